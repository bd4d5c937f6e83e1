import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Properties;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Executors;
import org.apache.kafka.clients.producer.ProducerRecord;

/** The bulk workload: BOOTSTRAP TOPIC prebuilt|java WARM_UP_MIB MIB PRODUCERS [SETTING=VALUE]... */
public final class Bulk {
    static final int VALUE_BYTES = 1024;
    static final Payloads PAYLOADS = new Payloads(VALUE_BYTES);

    /** Sends one producer's share of the records. */
    interface Sender {
        /** Returns how many records were acknowledged, which may be a few more than were asked for. */
        long send(long records) throws IOException;
    }

    private Bulk() {}

    public static void main(String[] args) throws Exception {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> Settings.exitOn(new Exception(error)));
        Properties settings = Settings.parse(args[0], args, 6);
        var senders = new ArrayList<Sender>();
        for (int i = 0; i < Integer.parseInt(args[5]); i++) {
            senders.add(args[2].equals("prebuilt") ? new Prebuilt(settings, args[1]) : producer(settings, args[1]));
        }
        send(senders, Long.parseLong(args[3]));

        System.out.println("measuring");
        long start = System.nanoTime();
        long bytes = send(senders, Long.parseLong(args[4]));
        System.out.println("{\"seconds\":" + (System.nanoTime() - start) / 1e9 + ",\"value_bytes\":" + bytes + "}");
    }

    private static Sender producer(Properties settings, String topic) {
        var producer = Settings.producer(settings);
        return records -> {
            for (long i = 0; i < records; i++) {
                producer.send(new ProducerRecord<>(topic, PAYLOADS.get(i)), (stored, error) -> Settings.exitOn(error));
            }
            producer.flush();
            return records;
        };
    }

    /** Runs the senders concurrently, and returns the total size in bytes of the values that were acknowledged. */
    private static long send(List<Sender> senders, long mebibytes) throws ExecutionException, InterruptedException {
        long share = (mebibytes << 20) / VALUE_BYTES / senders.size();
        var threads = Executors.newFixedThreadPool(senders.size());
        long records = 0;
        for (var sent : threads.invokeAll(senders.stream().<Callable<Long>>map(s -> () -> s.send(share)).toList())) {
            records += sent.get();
        }
        threads.shutdown();
        return records * VALUE_BYTES;
    }
}
