import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.Map;

import org.apache.kafka.connect.data.SchemaAndValue;
import org.apache.kafka.connect.json.JsonConverter;

/**
 * Reads lines of a decimal format (BASE64 or NUMERIC), a space, and JSON with an embedded schema. For each it prints
 * what Connect's JsonConverter writes for that schema and value.
 */
public final class ConnectJson {
    private ConnectJson() {}

    public static void main(String[] args) throws Exception {
        var converters = Map.of("BASE64", converter("BASE64"), "NUMERIC", converter("NUMERIC"));
        var input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        for (String line; (line = input.readLine()) != null; ) {
            String[] parts = line.split(" ", 2);
            JsonConverter converter = converters.get(parts[0]);
            SchemaAndValue data = converter.toConnectData("topic", parts[1].getBytes(UTF_8));
            System.out.write(converter.fromConnectData("topic", data.schema(), data.value()));
            System.out.println();
        }
    }

    private static JsonConverter converter(String decimalFormat) {
        var converter = new JsonConverter();
        converter.configure(Map.of("decimal.format", decimalFormat), false);
        return converter;
    }
}
