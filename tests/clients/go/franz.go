package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

type franzMember struct {
	member
	// The lock is held across a commit, so that no partition is revoked in the middle of one.
	lock        sync.Mutex
	uncommitted map[int32][]offsetRange
	last        map[int32]*kgo.Record
}

func runFranz(ctx context.Context, m member) error {
	protocol, known := map[string][]kgo.Opt{
		"eager":       {kgo.Balancers(kgo.RangeBalancer())},
		"cooperative": {kgo.Balancers(kgo.CooperativeStickyBalancer())},
		"consumer":    {kgo.Balancers(kgo.CooperativeStickyBalancer()), kgo.ServerSideBalancer()},
	}[m.protocol]
	if !known {
		return fmt.Errorf("no protocol is called %s", m.protocol)
	}
	f := &franzMember{member: m, uncommitted: map[int32][]offsetRange{}, last: map[int32]*kgo.Record{}}
	client, err := kgo.NewClient(append(protocol,
		kgo.SeedBrokers(m.bootstrap...),
		kgo.ConsumerGroup(m.group),
		kgo.ConsumeTopics(m.topic),
		kgo.ConsumeStartOffset(kgo.NewOffset().AtStart()),
		kgo.DisableAutoCommit(),
		kgo.BlockRebalanceOnPoll(),
		kgo.OnPartitionsRevoked(f.forget),
		kgo.OnPartitionsLost(f.forget),
		kgo.SessionTimeout(sessionTimeout),
		kgo.HeartbeatInterval(heartbeatInterval),
		kgo.RebalanceTimeout(rebalanceTimeout),
		kgo.MetadataMinAge(backoff),
		kgo.MetadataMaxAge(metadataAge),
		kgo.RetryBackoffFn(func(int) time.Duration { return backoff }),
		kgo.FetchMaxWait(500*time.Millisecond),
		kgo.FetchMaxBytes(fetchBytes),
	)...)
	if err != nil {
		return err
	}
	defer client.CloseAllowingRebalance()

	for ctx.Err() == nil {
		poll, cancel := context.WithTimeout(context.Background(), backoff)
		fetches := client.PollRecords(poll, batchRecords)
		cancel()
		f.lock.Lock()
		fetches.EachPartition(f.read)
		f.commit(client)
		f.lock.Unlock()
		client.AllowRebalance()
	}
	return nil
}

func (f *franzMember) read(fetched kgo.FetchTopicPartition) {
	if fetched.Err != nil && !errors.Is(fetched.Err, context.DeadlineExceeded) {
		f.logError("poll failed", fetched.Err)
	}
	var ranges []offsetRange
	for _, record := range fetched.Records {
		ranges = extend(ranges, record.Offset)
		f.last[record.Partition] = record
	}
	f.print("read", fetched.Partition, ranges)
	f.uncommitted[fetched.Partition] = append(f.uncommitted[fetched.Partition], ranges...)
}

func (f *franzMember) commit(client *kgo.Client) {
	if len(f.last) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), sessionTimeout)
	defer cancel()
	if err := client.CommitRecords(ctx, slices.Collect(maps.Values(f.last))...); err != nil {
		f.logError("commit failed", err)
		return
	}
	for partition, ranges := range f.uncommitted {
		f.print("committed", partition, ranges)
	}
	clear(f.uncommitted)
	clear(f.last)
}

func (f *franzMember) forget(_ context.Context, _ *kgo.Client, partitions map[string][]int32) {
	f.lock.Lock()
	defer f.lock.Unlock()
	for _, partition := range partitions[f.topic] {
		delete(f.uncommitted, partition)
		delete(f.last, partition)
	}
}
