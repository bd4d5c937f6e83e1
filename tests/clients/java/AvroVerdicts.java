import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import org.apache.avro.Schema;
import org.apache.avro.SchemaCompatibility;

/**
 * Judges pairs of Avro schemas. Each line of input has a reader's schema, a writer's schema, and another spelling of
 * the reader's, with tabs between them. Each line of output has one word.
 */
public final class AvroVerdicts {
    public static void main(String[] args) throws IOException {
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        var output = new StringBuilder();
        input.lines().forEach(line -> output.append(verdict(line.split("\t", -1))).append('\n'));
        System.out.print(output);
    }

    private static String verdict(String[] texts) {
        Schema reader = parse(texts[0]);
        Schema writer = parse(texts[1]);
        if (reader == null || writer == null) {
            return "invalid";
        }
        if (!texts[2].isEmpty() && !reader.toString().equals(String.valueOf(parse(texts[2])))) {
            return "respelled";
        }
        try {
            return SchemaCompatibility.checkReaderWriterCompatibility(reader, writer).getType().name().toLowerCase();
        } catch (RuntimeException aliasesMatchTwoFields) {
            return "ambiguous";
        }
    }

    /** Returns null for an invalid schema. Like a registry, it does not check defaults. */
    private static Schema parse(String text) {
        try {
            return new Schema.Parser().setValidateDefaults(false).parse(text);
        } catch (RuntimeException invalid) {
            return null;
        }
    }
}
