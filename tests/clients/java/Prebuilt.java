import java.io.EOFException;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.StandardSocketOptions;
import java.nio.ByteBuffer;
import java.nio.channels.SocketChannel;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Properties;
import java.util.Set;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.compress.Compression;
import org.apache.kafka.common.message.ProduceRequestData;
import org.apache.kafka.common.protocol.ApiKeys;
import org.apache.kafka.common.protocol.Errors;
import org.apache.kafka.common.record.internal.MemoryRecords;
import org.apache.kafka.common.record.internal.SimpleRecord;
import org.apache.kafka.common.requests.AbstractResponse;
import org.apache.kafka.common.requests.ProduceRequest;
import org.apache.kafka.common.requests.RequestHeader;

/**
 * Sends, over and over, Produce requests that Kafka's own classes encoded beforehand, and checks every answer.
 *
 * <p>KafkaProducer spends more CPU on a record than a broker does, so on a shared machine it sets the rate itself.
 * This leaves the cores to the server. The batches carry no producer id, or a repeated batch would be dropped.
 */
final class Prebuilt implements Bulk.Sender {
    private static final int PARTITIONS = 24;
    /** This many records keep a batch just under Kafka's default size limit. */
    private static final int RECORDS_PER_BATCH = 960;
    private static final int BATCHES_PER_REQUEST = 4;
    private static final int IN_FLIGHT = 5;
    private static final RequestHeader HEADER = new RequestHeader(ApiKeys.PRODUCE, (short) 9, "prebuilt", 0);

    private final List<ByteBuffer> frames = new ArrayList<>();
    private final SocketChannel socket;

    Prebuilt(Properties settings, String topic) throws ExecutionException, InterruptedException, IOException {
        awaitLeaders(settings, topic);
        for (int first = 0; first < PARTITIONS; first += BATCHES_PER_REQUEST) {
            frames.add(frame(topic, first));
        }
        String[] address = settings.getProperty("bootstrap.servers").split(":");
        socket = SocketChannel.open(new InetSocketAddress(address[0], Integer.parseInt(address[1])));
        socket.setOption(StandardSocketOptions.TCP_NODELAY, true);
    }

    @Override
    public long send(long records) throws IOException {
        int perRequest = RECORDS_PER_BATCH * BATCHES_PER_REQUEST;
        long requests = (records + perRequest - 1) / perRequest;
        long sent = 0;
        for (long answered = 0; answered < requests; answered++) {
            for (; sent < Math.min(requests, answered + IN_FLIGHT); sent++) {
                ByteBuffer frame = frames.get((int) (sent % frames.size())).rewind();
                while (frame.hasRemaining()) {
                    socket.write(frame);
                }
            }
            var errors = AbstractResponse.parseResponse(read(read(4).getInt()), HEADER).errorCounts();
            if (!errors.keySet().equals(Set.of(Errors.NONE))) {
                throw new IOException("the broker answered " + errors);
            }
        }
        return requests * perRequest;
    }

    /** Waits until every partition has a leader. This sender never retries, so a new topic must be ready first. */
    private static void awaitLeaders(Properties settings, String topic)
            throws ExecutionException, InterruptedException {
        var ends = new HashMap<TopicPartition, OffsetSpec>();
        for (int partition = 0; partition < PARTITIONS; partition++) {
            ends.put(new TopicPartition(topic, partition), OffsetSpec.latest());
        }
        try (var admin = Admin.create(settings)) {
            admin.listOffsets(ends).all().get();
        }
    }

    private static ByteBuffer frame(String topic, int firstPartition) {
        var batches = new ProduceRequestData.TopicProduceData().setName(topic);
        for (int partition = firstPartition; partition < firstPartition + BATCHES_PER_REQUEST; partition++) {
            int first = partition * RECORDS_PER_BATCH;
            var records = new SimpleRecord[RECORDS_PER_BATCH];
            Arrays.setAll(records, i -> new SimpleRecord(System.currentTimeMillis(), Bulk.PAYLOADS.get(first + i)));
            batches.partitionData().add(new ProduceRequestData.PartitionProduceData()
                    .setIndex(partition)
                    .setRecords(MemoryRecords.withRecords(Compression.NONE, records)));
        }
        var request = new ProduceRequestData().setAcks((short) -1).setTimeoutMs(30_000);
        request.topicData().add(batches);
        ByteBuffer bytes = new ProduceRequest(request, HEADER.apiVersion()).serializeWithHeader(HEADER);
        // The buffer is direct, or the JDK would copy it on every write.
        return ByteBuffer.allocateDirect(4 + bytes.remaining()).putInt(bytes.remaining()).put(bytes);
    }

    private ByteBuffer read(int length) throws IOException {
        ByteBuffer bytes = ByteBuffer.allocate(length);
        while (bytes.hasRemaining()) {
            if (socket.read(bytes) < 0) {
                throw new EOFException("the broker closed the connection");
            }
        }
        return bytes.flip();
    }
}
