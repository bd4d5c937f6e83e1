// Prints the committed records of partition 0 with one of three Go libraries.
//
//	franz-go|sarama|kafka-go BOOTSTRAP TOPIC FIRST_OFFSET LAST_OFFSET
//
// ../../README.md describes the lines that it prints.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/IBM/sarama"
	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kgo"
)

// A job is the records to print, from the offset first to the offset last, both included.
type job struct {
	bootstrap, topic string
	first, last      int64
}

var out = bufio.NewWriter(os.Stdout)

func text(field []byte) string {
	if field == nil {
		return "NULL"
	}
	return string(field)
}

// print prints a record, and reports whether it was the last.
func (j job) print(offset int64, timestamp time.Time, key []byte, headers []string, value []byte) bool {
	fmt.Fprintf(out, "0\t%d\t%d\t%s\t%s\t%s\n",
		offset, timestamp.UnixMilli(), text(key), strings.Join(headers, ","), text(value))
	return offset >= j.last
}

func readFranz(j job) error {
	client, err := kgo.NewClient(
		kgo.SeedBrokers(j.bootstrap),
		kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{j.topic: {0: kgo.NewOffset().At(j.first)}}),
		kgo.FetchIsolationLevel(kgo.ReadCommitted()),
	)
	if err != nil {
		return err
	}
	for {
		fetches := client.PollFetches(context.Background())
		if err := fetches.Err(); err != nil {
			return err
		}
		for _, record := range fetches.Records() {
			var headers []string
			for _, header := range record.Headers {
				headers = append(headers, header.Key+"="+text(header.Value))
			}
			if j.print(record.Offset, record.Timestamp, record.Key, headers, record.Value) {
				return nil
			}
		}
	}
}

func readSarama(j job) error {
	config := sarama.NewConfig()
	config.Consumer.Return.Errors = true
	config.Consumer.IsolationLevel = sarama.ReadCommitted
	consumer, err := sarama.NewConsumer([]string{j.bootstrap}, config)
	if err != nil {
		return err
	}
	partition, err := consumer.ConsumePartition(j.topic, 0, j.first)
	if err != nil {
		return err
	}
	for {
		select {
		case err := <-partition.Errors():
			return err
		case message := <-partition.Messages():
			var headers []string
			for _, header := range message.Headers {
				headers = append(headers, string(header.Key)+"="+text(header.Value))
			}
			if j.print(message.Offset, message.Timestamp, message.Key, headers, message.Value) {
				return nil
			}
		}
	}
}

func readKafkaGo(j job) error {
	reader := kafkago.NewReader(kafkago.ReaderConfig{
		Brokers:        []string{j.bootstrap},
		Topic:          j.topic,
		IsolationLevel: kafkago.ReadCommitted,
		ErrorLogger:    kafkago.LoggerFunc(log.Printf),
	})
	if err := reader.SetOffset(j.first); err != nil {
		return err
	}
	for {
		message, err := reader.FetchMessage(context.Background())
		if err != nil {
			return err
		}
		var headers []string
		for _, header := range message.Headers {
			headers = append(headers, header.Key+"="+text(header.Value))
		}
		if j.print(message.Offset, message.Time, message.Key, headers, message.Value) {
			return nil
		}
	}
}

func offset(argument string) int64 {
	number, err := strconv.ParseInt(argument, 10, 64)
	if err != nil {
		log.Fatal(err)
	}
	return number
}

func main() {
	libraries := map[string]func(job) error{"franz-go": readFranz, "sarama": readSarama, "kafka-go": readKafkaGo}
	if len(os.Args) != 6 || libraries[os.Args[1]] == nil {
		log.Fatal("usage: franz-go|sarama|kafka-go BOOTSTRAP TOPIC FIRST_OFFSET LAST_OFFSET")
	}
	if err := libraries[os.Args[1]](job{os.Args[2], os.Args[3], offset(os.Args[4]), offset(os.Args[5])}); err != nil {
		log.Fatal(err)
	}
	if err := out.Flush(); err != nil {
		log.Fatal(err)
	}
}
