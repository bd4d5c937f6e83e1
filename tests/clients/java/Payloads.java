import java.util.Random;

/** Incompressible values. They are generated in advance, or a workload would measure the random generator. */
final class Payloads {
    /** There are enough values that none repeats within a batch or a compression window. */
    private static final int COUNT = 16_384;

    private final byte[][] values;

    Payloads(int valueBytes) {
        values = new byte[COUNT][valueBytes];
        var random = new Random(1);
        for (byte[] value : values) {
            random.nextBytes(value);
        }
    }

    byte[] get(long index) {
        return values[(int) (index % COUNT)];
    }
}
