// Runs consumer group members with one of three Go libraries.
//
//	franz-go|sarama|kafka-go BOOTSTRAP TOPIC GROUP:COUNT[,GROUP:COUNT]... [protocol=NAME]
//
// ../README.md describes their options and output.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	sessionTimeout    = 10 * time.Second
	heartbeatInterval = time.Second
	rebalanceTimeout  = 30 * time.Second
	metadataAge       = 2 * time.Second
	backoff           = 200 * time.Millisecond
	batchRecords      = 2000
	fetchBytes        = 2 << 20
)

type member struct {
	bootstrap              []string
	topic, group, protocol string
}

// An offsetRange is the consecutive offsets from first up to, but not including, end.
type offsetRange struct{ first, end int64 }

// extend adds an offset to the last range if it follows on from it, and otherwise starts a new range.
func extend(ranges []offsetRange, offset int64) []offsetRange {
	if last := len(ranges) - 1; last >= 0 && ranges[last].end == offset {
		ranges[last].end++
		return ranges
	}
	return append(ranges, offsetRange{offset, offset + 1})
}

// Output goes through a logger, which writes each line under a lock, so that members' lines never interleave.
var out = log.New(os.Stdout, "", 0)

func (m member) print(event string, partition int32, ranges []offsetRange) {
	for _, r := range ranges {
		out.Printf("%s\t%s\t%s\t%d\t%d\t%d", event, m.group, m.topic, partition, r.first, r.end)
	}
}

func (m member) logError(what string, err error) {
	log.Printf("%s: %s: %v", m.group, what, err)
}

func parseGroup(text string) (string, int, error) {
	colon := strings.LastIndex(text, ":")
	count, err := strconv.Atoi(text[colon+1:])
	if colon < 1 || err != nil {
		return "", 0, fmt.Errorf("%q is not GROUP:COUNT", text)
	}
	return text[:colon], count, nil
}

func main() {
	libraries := map[string]func(context.Context, member) error{
		"franz-go": runFranz, "sarama": runSarama, "kafka-go": runKafkaGo,
	}
	if len(os.Args) < 5 || libraries[os.Args[1]] == nil {
		log.Fatal("usage: franz-go|sarama|kafka-go BOOTSTRAP TOPIC GROUP:COUNT[,GROUP:COUNT]... [protocol=NAME]")
	}
	protocol := "eager"
	for _, option := range os.Args[5:] {
		var known bool
		if protocol, known = strings.CutPrefix(option, "protocol="); !known {
			log.Fatalf("unsupported option: %s", option)
		}
	}

	ctx, stop := context.WithCancel(context.Background())
	var members sync.WaitGroup
	for text := range strings.SplitSeq(os.Args[4], ",") {
		group, count, err := parseGroup(text)
		if err != nil {
			log.Fatal(err)
		}
		m := member{strings.Split(os.Args[2], ","), os.Args[3], group, protocol}
		for range count {
			members.Go(func() {
				if err := libraries[os.Args[1]](ctx, m); err != nil {
					log.Fatal(err)
				}
			})
		}
	}
	_, _ = io.Copy(io.Discard, os.Stdin)
	stop()
	members.Wait()
}
