// Measures the throughput of one franz-go client. Flood.java and flood.py do the same for other libraries.
//
//	produce BOOTSTRAP TOPIC WARM_UP_SECONDS SECONDS [OPTION=VALUE]...
//	consume BOOTSTRAP TOPIC RECORDS
package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

const (
	valueBytes = 1024
	values     = 16384
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func option(text string) kgo.Opt {
	switch name, value, _ := strings.Cut(text, "="); name {
	case "MaxBufferedRecords":
		return kgo.MaxBufferedRecords(must(strconv.Atoi(value)))
	case "ProducerBatchMaxBytes":
		return kgo.ProducerBatchMaxBytes(int32(must(strconv.Atoi(value))))
	case "BrokerMaxWriteBytes":
		return kgo.BrokerMaxWriteBytes(int32(must(strconv.Atoi(value))))
	case "ProducerLinger":
		return kgo.ProducerLinger(must(time.ParseDuration(value)))
	default:
		log.Fatalf("unsupported option: %s", text)
		return nil
	}
}

func produce(options []kgo.Opt, warmUp, duration time.Duration) {
	client, payloads := must(kgo.NewClient(options...)), make([]byte, values*valueBytes)
	must(rand.Read(payloads))
	var acknowledged atomic.Int64
	count := func(record *kgo.Record, err error) {
		must(record, err)
		acknowledged.Add(1)
	}
	go func() {
		for i := 0; ; i = (i + 1) % values {
			client.Produce(context.Background(), &kgo.Record{Value: payloads[i*valueBytes:][:valueBytes]}, count)
		}
	}()
	time.Sleep(warmUp)
	fmt.Println("measuring")
	start, before := time.Now(), acknowledged.Load()
	time.Sleep(duration)
	report(start, acknowledged.Load()-before)
}

func consume(options []kgo.Opt, records int) {
	fmt.Println("measuring")
	start, client := time.Now(), must(kgo.NewClient(options...))
	for read := 0; read < records; {
		fetches := client.PollFetches(context.Background())
		read += must(fetches, fetches.Err()).NumRecords()
	}
	report(start, int64(records))
}

func report(start time.Time, records int64) {
	fmt.Printf("{\"seconds\":%f,\"value_bytes\":%d}\n", time.Since(start).Seconds(), records*valueBytes)
}

func main() {
	command, seeds, topic, rest := os.Args[1], kgo.SeedBrokers(os.Args[2]), os.Args[3], os.Args[4:]
	if command == "consume" {
		consume([]kgo.Opt{seeds, kgo.ConsumeTopics(topic)}, must(strconv.Atoi(rest[0])))
		return
	}
	options := []kgo.Opt{seeds, kgo.DefaultProduceTopic(topic)}
	for _, text := range rest[2:] {
		options = append(options, option(text))
	}
	produce(options, must(time.ParseDuration(rest[0]+"s")), must(time.ParseDuration(rest[1]+"s")))
}
