import java.io.IOException;
import java.io.OutputStream;
import java.util.Properties;
import java.util.regex.Pattern;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.Grouped;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.kstream.Produced;
import org.apache.kafka.streams.processor.StateRestoreListener;

/**
 * Counts flights by destination with Kafka Streams, until the end of stdin: INPUT OUTPUT [SETTING=VALUE]...
 *
 * <p>Each time that it restores a partition of its state store, it prints the number of records restored.
 */
public final class Counts implements StateRestoreListener {
    private static final Pattern DESTINATION = Pattern.compile("\"dest\":\"(\\w+)\"");

    private Counts() {}

    public static void main(String[] args) throws IOException {
        var settings = new Properties();
        for (int i = 2; i < args.length; i++) {
            String[] pair = args[i].split("=", 2);
            settings.put(pair[0], pair[1]);
        }
        try (var streams = new KafkaStreams(topology(args[0], args[1]), settings)) {
            streams.setGlobalStateRestoreListener(new Counts());
            streams.setStateListener((state, before) -> {
                if (state == KafkaStreams.State.ERROR) {
                    System.exit(1);
                }
            });
            streams.start();
            System.in.transferTo(OutputStream.nullOutputStream());
        }
    }

    private static Topology topology(String input, String output) {
        var builder = new StreamsBuilder();
        builder.stream(input, Consumed.with(Serdes.String(), Serdes.String()))
                .map((aircraft, flight) -> KeyValue.pair(destination(flight), ""))
                .groupByKey(Grouped.with("destinations", Serdes.String(), Serdes.String()))
                .count(Materialized.as("counts"))
                .toStream()
                .mapValues(count -> count.toString())
                .to(output, Produced.with(Serdes.String(), Serdes.String()));
        return builder.build();
    }

    private static String destination(String flight) {
        return DESTINATION.matcher(flight).results().findFirst().orElseThrow().group(1);
    }

    @Override
    public void onRestoreStart(TopicPartition partition, String store, long start, long end) {}

    @Override
    public void onBatchRestored(TopicPartition partition, String store, long end, long records) {}

    @Override
    public void onRestoreEnd(TopicPartition partition, String store, long records) {
        System.out.println(records);
    }
}
