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
			m.logError("consuming failed", fmt.Errorf(format, args...))
		}),
	})
	for ctx.Err() == nil {
		message, err := reader.FetchMessage(ctx)
		if err != nil {
			if ctx.Err() == nil {
				m.logError("poll failed", err)
				time.Sleep(backoff)
			}
			continue
		}
		ranges := extend(nil, message.Offset)
		m.print("read", int32(message.Partition), ranges)
		if err := reader.CommitMessages(ctx, message); err != nil {
			m.logError("commit failed", err)
			continue
		}
		m.print("committed", int32(message.Partition), ranges)
	}
	if err := reader.Close(); err != nil {
		m.logError("leaving failed", err)
	}
	return nil
}
