// Runs a sarama producer with its default settings: produce BOOTSTRAP TOPIC
//
// ../../README.md describes the lines that it reads and prints.
package main

import (
	"bufio"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/IBM/sarama"
)

func nullable(field string) []byte {
	if field == "NULL" {
		return nil
	}
	return []byte(field)
}

func parse(topic, line string) (*sarama.ProducerMessage, error) {
	fields := strings.SplitN(line, "\t", 4)
	millis, err := strconv.ParseInt(fields[0], 10, 64)
	if err != nil || len(fields) < 4 {
		return nil, fmt.Errorf("%q is not a record", line)
	}
	message := &sarama.ProducerMessage{Topic: topic, Timestamp: time.UnixMilli(millis)}
	if key := nullable(fields[1]); key != nil {
		message.Key = sarama.ByteEncoder(key)
	}
	if value := nullable(fields[3]); value != nil {
		message.Value = sarama.ByteEncoder(value)
	}
	for header := range strings.SplitSeq(fields[2], ",") {
		if name, value, found := strings.Cut(header, "="); found {
			message.Headers = append(message.Headers, sarama.RecordHeader{Key: []byte(name), Value: nullable(value)})
		}
	}
	return message, nil
}

func main() {
	if len(os.Args) != 4 || os.Args[1] != "produce" {
		log.Fatal("usage: produce BOOTSTRAP TOPIC")
	}
	sarama.Logger = log.New(os.Stderr, "", log.Ltime|log.Lmicroseconds)
	config := sarama.NewConfig()
	config.Producer.Return.Successes = true
	producer, err := sarama.NewAsyncProducer(strings.Split(os.Args[2], ","), config)
	if err != nil {
		log.Fatal(err)
	}
	var unanswered sync.WaitGroup
	go func() {
		for stored := range producer.Successes() {
			fmt.Printf("%d\t%d\t%d\n", stored.Metadata, stored.Partition, stored.Offset)
			unanswered.Done()
		}
	}()
	go func() {
		for failure := range producer.Errors() {
			log.Fatalf("record %d: %v", failure.Msg.Metadata, failure.Err)
		}
	}()

	input := bufio.NewScanner(os.Stdin)
	for index := 0; input.Scan(); index++ {
		message, err := parse(os.Args[3], input.Text())
		if err != nil {
			log.Fatal(err)
		}
		message.Metadata = index
		unanswered.Add(1)
		producer.Input() <- message
	}
	if err := input.Err(); err != nil {
		log.Fatal(err)
	}
	unanswered.Wait()
}
