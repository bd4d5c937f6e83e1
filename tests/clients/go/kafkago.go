package main

import (
	"context"
	"fmt"
	"time"

	kafkago "github.com/segmentio/kafka-go"
)

func runKafkaGo(ctx context.Context, m member) error {
	if m.protocol != "eager" {
		return fmt.Errorf("unsupported with kafka-go: protocol=%s", m.protocol)
	}
	reader := kafkago.NewReader(kafkago.ReaderConfig{
		Brokers:           m.bootstrap,
		Topic:             m.topic,
		GroupID:           m.group,
		StartOffset:       kafkago.FirstOffset,
		MaxBytes:          fetchBytes,
		MaxWait:           2 * time.Second,
		SessionTimeout:    sessionTimeout,
		HeartbeatInterval: heartbeatInterval,
		RebalanceTimeout:  rebalanceTimeout,
		JoinGroupBackoff:  backoff,
		ErrorLogger: kafkago.LoggerFunc(func(format string, args ...any) {
			m.note("consuming failed", fmt.Errorf(format, args...))
		}),
	})
	for ctx.Err() == nil {
		message, err := reader.FetchMessage(ctx)
		if err != nil {
			if ctx.Err() == nil {
				m.note("poll failed", err)
				time.Sleep(backoff)
			}
			continue
		}
		runs := extend(nil, message.Offset)
		m.print("read", int32(message.Partition), runs)
		if err := reader.CommitMessages(ctx, message); err != nil {
			m.note("commit failed", err)
			continue
		}
		m.print("committed", int32(message.Partition), runs)
	}
	if err := reader.Close(); err != nil {
		m.note("leaving failed", err)
	}
	return nil
}
