import java.util.Properties;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Client settings from a command line. Whatever it does not name keeps the client's default. */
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

    /** For a producer's callback, where an exception would only be logged. */
    static void exitOn(Exception error) {
        if (error != null) {
            error.printStackTrace();
            System.exit(1);
        }
    }
}
