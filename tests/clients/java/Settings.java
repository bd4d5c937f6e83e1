import java.util.Map;
import java.util.Properties;
import org.apache.kafka.clients.consumer.CooperativeStickyAssignor;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.RangeAssignor;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Builds clients from the settings on a command line. A setting that is not given keeps the client's default. */
final class Settings {
    private Settings() {}

    /** Reads the arguments from {@code first} on as NAME=VALUE. */
    static Properties parse(String bootstrap, String[] args, int first) {
        var settings = new Properties();
        settings.put("bootstrap.servers", bootstrap);
        for (int i = first; i < args.length; i++) {
            String[] pair = args[i].split("=", 2);
            settings.put(pair[0], pair[1]);
        }
        return settings;
    }

    static KafkaProducer<byte[], byte[]> producer(Properties settings) {
        return new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
    }

    static KafkaConsumer<byte[], byte[]> consumer(Properties settings) {
        return new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
    }

    /** Returns the consumer settings that select the named rebalance protocol. */
    static Map<String, String> protocol(String name) {
        return switch (name) {
            case "eager" -> classic(RangeAssignor.class);
            case "cooperative" -> classic(CooperativeStickyAssignor.class);
            case "consumer" -> Map.of("group.protocol", "consumer");
            default -> throw new IllegalArgumentException("no protocol is called " + name);
        };
    }

    private static Map<String, String> classic(Class<?> assignor) {
        return Map.of("group.protocol", "classic", "partition.assignment.strategy", assignor.getName());
    }

    /** Makes an uncaught exception in any thread end the program with status 1. */
    static void exitOnUncaught() {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> exitOn(error));
    }

    /**
     * Ends the program if there is an error. A producer's callback needs this, as an exception there is only logged.
     */
    static void exitOn(Throwable error) {
        if (error != null) {
            error.printStackTrace();
            System.exit(1);
        }
    }
}
