package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/IBM/sarama"
)

type saramaMember struct {
	member
	client sarama.Client
}

func saramaConfig() *sarama.Config {
	config := sarama.NewConfig()
	config.Net.ReadTimeout = rebalanceTimeout + 5*time.Second
	config.Metadata.RefreshFrequency = metadataAge
	config.Metadata.AllowAutoTopicCreation = false
	config.Consumer.Return.Errors = true
	config.Consumer.Retry.Backoff = backoff
	config.Consumer.Fetch.MaxBytes = fetchBytes
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	config.Consumer.Offsets.AutoCommit.Enable = false
	config.Consumer.Group.Session.Timeout = sessionTimeout
	config.Consumer.Group.Heartbeat.Interval = heartbeatInterval
	config.Consumer.Group.Rebalance.Timeout = rebalanceTimeout
	config.Consumer.Group.Rebalance.Retry.Backoff = backoff
	config.ChannelBufferSize = batchRecords
	return config
}

func runSarama(ctx context.Context, m member) error {
	if m.protocol != "eager" {
		return fmt.Errorf("unsupported with sarama: protocol=%s", m.protocol)
	}
	client, err := sarama.NewClient(m.bootstrap, saramaConfig())
	for err != nil {
		if m.logError("connecting failed", err); ctx.Err() != nil {
			return nil
		}
		time.Sleep(backoff)
		client, err = sarama.NewClient(m.bootstrap, saramaConfig())
	}
	defer client.Close()
	group, err := sarama.NewConsumerGroupFromClient(m.group, client)
	if err != nil {
		return err
	}
	go func() {
		for err := range group.Errors() {
			m.logError("consuming failed", err)
		}
	}()
	for ctx.Err() == nil {
		if err := group.Consume(ctx, []string{m.topic}, saramaMember{m, client}); err != nil {
			m.logError("session failed", err)
			time.Sleep(backoff)
		}
	}
	if err := group.Close(); err != nil {
		m.logError("leaving failed", err)
	}
	return nil
}

func (saramaMember) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (saramaMember) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (s saramaMember) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	var uncommitted []offsetRange
	for session.Context().Err() == nil {
		select {
		case message, open := <-claim.Messages():
			if !open {
				return nil
			}
			ranges := extend(nil, message.Offset)
			for range len(claim.Messages()) {
				if message, open := <-claim.Messages(); open {
					ranges = extend(ranges, message.Offset)
				}
			}
			s.print("read", claim.Partition(), ranges)
			uncommitted = append(uncommitted, ranges...)
		case <-time.After(backoff):
		}
		if len(uncommitted) == 0 {
			continue
		}
		if err := s.commit(session, claim.Partition(), uncommitted[len(uncommitted)-1].end); err != nil {
			s.logError("commit failed", err)
			time.Sleep(backoff)
			continue
		}
		s.print("committed", claim.Partition(), uncommitted)
		uncommitted = nil
	}
	return nil
}

// commit sends the OffsetCommit request itself, because the session's Commit does not report whether it succeeded.
func (s saramaMember) commit(session sarama.ConsumerGroupSession, partition int32, end int64) error {
	coordinator, err := s.client.Coordinator(s.group)
	if err != nil {
		return err
	}
	request := sarama.NewOffsetCommitRequest(s.client.Config(), s.group)
	request.ConsumerID, request.ConsumerGroupGeneration = session.MemberID(), session.GenerationID()
	request.AddBlockWithLeaderEpoch(s.topic, partition, end, -1, 0, "")
	response, err := coordinator.CommitOffset(request)
	if err != nil {
		_ = coordinator.Close()
		return errors.Join(err, s.client.RefreshCoordinator(s.group))
	}
	switch code, answered := response.Errors[s.topic][partition]; {
	case !answered:
		return sarama.ErrIncompleteResponse
	case code == sarama.ErrNoError:
		return nil
	case code == sarama.ErrNotCoordinatorForConsumer || code == sarama.ErrConsumerCoordinatorNotAvailable:
		return errors.Join(code, s.client.RefreshCoordinator(s.group))
	default:
		return code
	}
}
