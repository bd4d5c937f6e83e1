import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.Arrays;
import java.util.Random;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.locks.LockSupport;
import org.apache.kafka.clients.producer.ProducerRecord;

/**
 * The orders workload: BOOTSTRAP TOPIC WARM_UP_SECONDS SECONDS [SETTING=VALUE]...
 *
 * <p>Latency is measured from the moment that a record was due to be sent, so a producer that falls behind cannot hide
 * it. orders.py runs the same workload with librdkafka.
 */
public final class Orders {
    private static final int RECORDS_PER_SECOND = 3000;
    private static final int VALUE_BYTES = 1500;
    private static final int CUSTOMERS = 100_000;

    private Orders() {}

    public static void main(String[] args) throws ExecutionException, InterruptedException {
        String topic = args[1];
        int warmUp = Integer.parseInt(args[2]) * RECORDS_PER_SECOND;
        int total = warmUp + Integer.parseInt(args[3]) * RECORDS_PER_SECOND;
        var payloads = new Payloads(VALUE_BYTES);
        var random = new Random(1);
        var latenciesMs = new double[total];
        var unacknowledged = new CountDownLatch(total);

        try (var producer = Settings.producer(Settings.parse(args[0], args, 4))) {
            // Send one record first, or connecting and getting a producer id would leave a backlog that outlasts the
            // warm-up.
            producer.send(new ProducerRecord<>(topic, payloads.get(0))).get();

            long start = System.nanoTime();
            for (int i = 0; i < total; i++) {
                int index = i;
                long due = start + index * 1_000_000_000L / RECORDS_PER_SECOND;
                while (System.nanoTime() < due) {
                    LockSupport.parkNanos(due - System.nanoTime());
                }
                if (index == warmUp) {
                    System.out.println("measuring");
                }
                byte[] key = ("customer-" + random.nextInt(CUSTOMERS)).getBytes(UTF_8);
                producer.send(new ProducerRecord<>(topic, key, payloads.get(index)), (stored, error) -> {
                    Settings.exitOn(error);
                    latenciesMs[index] = (System.nanoTime() - due) / 1e6;
                    unacknowledged.countDown();
                });
            }
            unacknowledged.await();

            double[] sorted = Arrays.stream(latenciesMs, warmUp, total).sorted().toArray();
            System.out.println("{\"p50_ms\":" + sorted[sorted.length / 2]
                    + ",\"p99_ms\":" + sorted[(int) (sorted.length * 99L / 100)] + "}");
        }
    }
}
