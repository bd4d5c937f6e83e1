import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedOutputStream;
import java.io.BufferedReader;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.time.Duration;
import java.util.Properties;
import java.util.StringJoiner;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/**
 * Drives the Java client: COMMAND BOOTSTRAP TOPIC [SETTING=VALUE]...
 *
 * <p>../README.md describes the lines that it reads and prints.
 */
public final class Client {
    private static final String NULL = "NULL";
    private static final PrintStream OUT =
            new PrintStream(new BufferedOutputStream(new FileOutputStream(FileDescriptor.out)), false, UTF_8);

    private Client() {}

    public static void main(String[] args) throws Exception {
        Properties settings = Settings.parse(args[1], args, 3);
        try {
            switch (args[0]) {
                case "produce" -> produce(args[2], settings);
                case "consume" -> consume(args[2], settings);
                case "brokers" -> brokers(settings);
                default -> throw new IllegalArgumentException("no command is called " + args[0]);
            }
        } finally {
            OUT.flush();
        }
    }

    private static void produce(String topic, Properties settings) throws IOException {
        var input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        var inFlight = new AtomicLong();
        boolean printsFailures = settings.remove("failures") != null;
        try (var producer = Settings.producer(settings)) {
            long count = 0;
            for (String line = input.readLine(); line != null; line = input.readLine()) {
                long index = count++;
                inFlight.incrementAndGet();
                producer.send(parse(topic, line), (stored, error) -> {
                    if (!printsFailures) {
                        Settings.exitOn(error);
                    }
                    OUT.print(index + "\t" + stored.partition() + "\t" + stored.offset() + "\n");
                    if (inFlight.decrementAndGet() == 0) {
                        OUT.flush();
                    }
                });
            }
        }
    }

    private static void consume(String topic, Properties settings) {
        Object from = settings.remove("from");
        boolean follows = settings.remove("follow") != null;
        try (var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            var partitions = consumer.partitionsFor(topic).stream()
                    .map(info -> new TopicPartition(topic, info.partition()))
                    .toList();
            consumer.assign(partitions);
            if (from == null) {
                consumer.seekToBeginning(partitions);
            } else {
                partitions.forEach(partition -> consumer.seek(partition, Long.parseLong(from.toString())));
            }
            var ends = consumer.endOffsets(partitions);
            while (follows || partitions.stream().anyMatch(tp -> consumer.position(tp) < ends.get(tp))) {
                consumer.poll(Duration.ofMillis(100)).forEach(record -> OUT.print(format(record)));
                OUT.flush();
            }
        }
    }

    private static void brokers(Properties settings) throws ExecutionException, InterruptedException {
        try (var admin = Admin.create(settings)) {
            for (var node : admin.describeCluster().nodes().get()) {
                OUT.print(node.id() + "\t" + node.host() + ":" + node.port() + "\n");
            }
        }
    }

    private static ProducerRecord<byte[], byte[]> parse(String topic, String line) {
        String[] fields = line.split("\t", 4);
        var record = new ProducerRecord<>(topic, null, Long.valueOf(fields[0]), read(fields[1]), read(fields[3]));
        if (!fields[2].isEmpty()) {
            for (String header : fields[2].split(",")) {
                String[] pair = header.split("=", 2);
                record.headers().add(pair[0], read(pair[1]));
            }
        }
        return record;
    }

    private static String format(ConsumerRecord<byte[], byte[]> record) {
        var headers = new StringJoiner(",");
        record.headers().forEach(header -> headers.add(header.key() + "=" + write(header.value())));
        return record.partition() + "\t" + record.offset() + "\t" + record.timestamp() + "\t" + write(record.key())
                + "\t" + headers + "\t" + write(record.value()) + "\n";
    }

    private static byte[] read(String field) {
        return field.equals(NULL) ? null : field.getBytes(UTF_8);
    }

    private static String write(byte[] field) {
        return field == null ? NULL : new String(field, UTF_8);
    }
}
