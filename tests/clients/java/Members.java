import java.io.IOException;
import java.io.OutputStream;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Properties;
import java.util.concurrent.locks.LockSupport;
import java.util.regex.Pattern;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.consumer.SubscriptionPattern;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.FencedInstanceIdException;
import org.apache.kafka.common.errors.InvalidRegularExpression;
import org.apache.kafka.common.errors.UnreleasedInstanceIdException;
import org.apache.kafka.common.errors.UnsupportedAssignorException;
import org.apache.kafka.common.errors.UnsupportedVersionException;

/**
 * Runs consumer group members: BOOTSTRAP TOPIC GROUP:COUNT[,GROUP:COUNT]... [OPTION=VALUE]...
 *
 * <p>../README.md describes their options and output.
 */
public final class Members implements ConsumerRebalanceListener {
    private static final Map<String, String> SETTINGS = Map.of(
            "enable.auto.commit", "false",
            "auto.offset.reset", "earliest",
            "allow.auto.create.topics", "false",
            "metadata.max.age.ms", "2000",
            "reconnect.backoff.max.ms", "500",
            "retry.backoff.max.ms", "500",
            "request.timeout.ms", "10000",
            "default.api.timeout.ms", "10000",
            "fetch.max.bytes", "2097152",
            "max.poll.records", "2000");

    private static volatile boolean inputEnded;

    /** Consecutive offsets from {@code first} up to, but not including, {@code end}. */
    private record OffsetRange(long first, long end, Optional<Integer> leaderEpoch) {}

    private final String group;
    private final KafkaConsumer<byte[], byte[]> consumer;
    private final Map<TopicPartition, List<OffsetRange>> uncommitted = new HashMap<>();

    private Members(Properties settings) {
        group = settings.getProperty("group.id");
        consumer = Settings.consumer(settings);
    }

    public static void main(String[] args) throws IOException {
        Settings.exitOnUncaught();
        Properties options = Settings.parse(args[0], args, 3);
        var settings = new Properties();
        settings.putAll(SETTINGS);
        settings.put("bootstrap.servers", options.remove("bootstrap.servers"));
        String protocol = take(options, "protocol").orElse("eager");
        settings.putAll(Settings.protocol(protocol));
        boolean classic = !protocol.equals("consumer");
        if (classic) {
            settings.putAll(Map.of("session.timeout.ms", "10000", "heartbeat.interval.ms", "1000"));
        } else {
            take(options, "assignor").ifPresent(name -> settings.put("group.remote.assignor", name));
        }
        Optional<String> instance = take(options, "instance");
        boolean regex = options.remove("regex", "true");
        if (!options.isEmpty()) {
            throw new IllegalArgumentException("unsupported options: " + options);
        }

        for (String groupAndCount : args[2].split(",")) {
            int colon = groupAndCount.lastIndexOf(':');
            String group = groupAndCount.substring(0, colon);
            settings.put("group.id", group);
            for (int n = 0; n < Integer.parseInt(groupAndCount.substring(colon + 1)); n++) {
                if (instance.isPresent()) {
                    settings.put("group.instance.id", instance.get() + "-" + group + "-" + n);
                }
                var member = new Members(settings);
                if (!regex) {
                    member.consumer.subscribe(List.of(args[1]), member);
                } else if (classic) {
                    member.consumer.subscribe(Pattern.compile(args[1]), member);
                } else {
                    member.consumer.subscribe(new SubscriptionPattern(args[1]), member);
                }
                new Thread(member::run).start();
            }
        }
        System.in.transferTo(OutputStream.nullOutputStream());
        inputEnded = true;
    }

    private static Optional<String> take(Properties options, String name) {
        return Optional.ofNullable((String) options.remove(name));
    }

    @Override
    public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
        if (!partitions.isEmpty()) {
            System.out.print("assigned\t" + group + "\t" + partitions.size() + "\n");
        }
    }

    @Override
    public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
        partitions.forEach(uncommitted::remove);
    }

    private void run() {
        while (!inputEnded) {
            try {
                var records = consumer.poll(Duration.ofMillis(200));
                records.partitions().forEach(partition -> read(partition, records.records(partition)));
                commit();
            } catch (FencedInstanceIdException | UnreleasedInstanceIdException | UnsupportedAssignorException
                    | UnsupportedVersionException | InvalidRegularExpression fatal) {
                throw fatal;
            } catch (KafkaException error) {
                System.err.println(group + ": " + error);
                LockSupport.parkNanos(100_000_000);
            }
        }
        consumer.close();
    }

    private void read(TopicPartition partition, List<ConsumerRecord<byte[], byte[]>> records) {
        var ranges = new ArrayList<OffsetRange>();
        for (var record : records) {
            boolean continues = !ranges.isEmpty() && ranges.get(ranges.size() - 1).end() == record.offset();
            long first = continues ? ranges.remove(ranges.size() - 1).first() : record.offset();
            ranges.add(new OffsetRange(first, record.offset() + 1, record.leaderEpoch()));
        }
        print("read", partition, ranges);
        uncommitted.computeIfAbsent(partition, unused -> new ArrayList<>()).addAll(ranges);
    }

    private void commit() {
        if (uncommitted.isEmpty()) {
            return;
        }
        var ends = new HashMap<TopicPartition, OffsetAndMetadata>();
        uncommitted.forEach((partition, ranges) -> {
            OffsetRange last = ranges.get(ranges.size() - 1);
            ends.put(partition, new OffsetAndMetadata(last.end(), last.leaderEpoch(), ""));
        });
        consumer.commitSync(ends);
        uncommitted.forEach((partition, ranges) -> print("committed", partition, ranges));
        uncommitted.clear();
    }

    private void print(String event, TopicPartition partition, List<OffsetRange> ranges) {
        for (OffsetRange range : ranges) {
            System.out.print(event + "\t" + group + "\t" + partition.topic() + "\t" + partition.partition() + "\t"
                    + range.first() + "\t" + range.end() + "\n");
        }
    }
}
