import java.time.Duration;
import java.util.Properties;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;

/**
 * Measures the throughput of one Java client. flood.py and go/flood do the same for other libraries.
 *
 * <pre>
 * produce BOOTSTRAP TOPIC WARM_UP_SECONDS SECONDS [SETTING=VALUE]...
 * consume BOOTSTRAP TOPIC RECORDS
 * </pre>
 */
public final class Flood {
    private Flood() {}

    public static void main(String[] args) throws InterruptedException {
        Settings.exitOnUncaught();
        if (args[0].equals("produce")) {
            produce(Settings.parse(args[1], args, 5), args[2], Long.parseLong(args[3]), Long.parseLong(args[4]));
        } else {
            consume(Settings.parse(args[1], args, 4), args[2], Long.parseLong(args[3]));
        }
        // Exit without flushing, since records that are still buffered are not part of the measurement.
        Runtime.getRuntime().halt(0);
    }

    private static void produce(Properties settings, String topic, long warmUp, long seconds)
            throws InterruptedException {
        var producer = Settings.producer(settings);
        var acknowledged = new AtomicLong();
        producer.partitionsFor(topic);
        new Thread(() -> {
            for (long i = 0; ; i++) {
                producer.send(new ProducerRecord<>(topic, Bulk.PAYLOADS.get(i)), (stored, error) -> {
                    Settings.exitOn(error);
                    acknowledged.incrementAndGet();
                });
            }
        }).start();
        Thread.sleep(warmUp * 1000);
        System.out.println("measuring");
        long start = System.nanoTime();
        long before = acknowledged.get();
        Thread.sleep(seconds * 1000);
        report(start, acknowledged.get() - before);
    }

    private static void consume(Properties settings, String topic, long records) {
        var consumer = Settings.consumer(settings);
        var partitions = consumer.partitionsFor(topic).stream().map(p -> new TopicPartition(topic, p.partition()));
        consumer.assign(partitions.toList());
        System.out.println("measuring");
        long start = System.nanoTime();
        consumer.seekToBeginning(consumer.assignment());
        for (long read = 0; read < records; ) {
            read += consumer.poll(Duration.ofSeconds(1)).count();
        }
        report(start, records);
    }

    private static void report(long start, long records) {
        double seconds = (System.nanoTime() - start) / 1e9;
        System.out.println("{\"seconds\":" + seconds + ",\"value_bytes\":" + records * Bulk.VALUE_BYTES + "}");
    }
}
