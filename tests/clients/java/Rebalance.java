import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.Random;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.WakeupException;

/**
 * The rebalance workload: BOOTSTRAP TOPIC GROUP MEMBERS eager|cooperative|consumer
 *
 * <p>Times how long a group takes to settle when it forms, when one more member joins, and when that member leaves.
 * It is settled when every partition has one owner, every member owns some, and the shares differ by at most one.
 */
public final class Rebalance {
    private static final int TIMEOUT_MINUTES = 5;

    private final String topic;
    private final Properties settings;
    private final Map<Member, Set<TopicPartition>> shares = new HashMap<>();
    private int partitionCount;
    private List<Member> live = List.of();
    private CompletableFuture<Long> settledAt = new CompletableFuture<>();

    private Rebalance(String topic, Properties settings) {
        this.topic = topic;
        this.settings = settings;
    }

    public static void main(String[] args) throws InterruptedException {
        Settings.exitOnUncaught();
        Properties settings = Settings.parse(args[0], args, 5);
        settings.put("group.id", args[2]);
        settings.putAll(Settings.protocol(args[4]));
        new Rebalance(args[1], settings).measure(Integer.parseInt(args[3]));
    }

    private void measure(int count) throws InterruptedException {
        var all = new ArrayList<Member>();
        while (all.size() <= count) {
            all.add(new Member());
        }
        List<Member> initial = all.subList(0, count);
        Member extra = all.get(count);
        // This also connects each client, so that no measurement includes the time to connect.
        all.forEach(member -> partitionCount = member.consumer.partitionsFor(topic).size());
        if (partitionCount < 2 * count) {
            throw new IllegalArgumentException(topic + " needs at least " + 2 * count + " partitions");
        }

        System.out.println("measuring");
        double form = time(initial, () -> initial.forEach(member -> member.thread.start()));
        waitOutOfPhase();
        double join = time(all, extra.thread::start);
        waitOutOfPhase();
        double leave = time(initial, extra.consumer::wakeup);
        System.out.println("{\"form_ms\":" + form + ",\"join_ms\":" + join + ",\"leave_ms\":" + leave + "}");
        initial.forEach(member -> member.consumer.wakeup());
    }

    /** Sleeps for a random time, so that the next event falls at no fixed point between the members' heartbeats. */
    private static void waitOutOfPhase() throws InterruptedException {
        Thread.sleep(new Random().nextInt(5000, 10_000));
    }

    /** Runs {@code event}, and returns the milliseconds until the group has settled with exactly these members. */
    private double time(List<Member> members, Runnable event) {
        var settled = new CompletableFuture<Long>();
        synchronized (this) {
            live = members;
            settledAt = settled;
        }
        long start = System.nanoTime();
        event.run();
        return (settled.orTimeout(TIMEOUT_MINUTES, TimeUnit.MINUTES).join() - start) / 1e6;
    }

    /** Records a change to a member's assignment, and completes {@code settledAt} if the group has now settled. */
    private synchronized void change(Member member, Collection<TopicPartition> lost, Collection<TopicPartition> won) {
        Set<TopicPartition> share = shares.computeIfAbsent(member, unused -> new HashSet<>());
        lost.forEach(share::remove);
        share.addAll(won);
        var sizes = live.stream().mapToInt(m -> shares.getOrDefault(m, Set.of()).size()).summaryStatistics();
        if (sizes.getSum() == partitionCount && sizes.getMin() > 0 && sizes.getMax() - sizes.getMin() <= 1) {
            var owned = shares.values().stream().flatMap(Set::stream).toList();
            if (owned.size() == partitionCount && Set.copyOf(owned).size() == partitionCount) {
                settledAt.complete(System.nanoTime());
            }
        }
    }

    private final class Member implements ConsumerRebalanceListener {
        final KafkaConsumer<byte[], byte[]> consumer = Settings.consumer(settings);
        final Thread thread = new Thread(this::run);

        private void run() {
            try {
                consumer.subscribe(List.of(topic), this);
                while (true) {
                    consumer.poll(Duration.ofSeconds(1));
                }
            } catch (WakeupException stopRequested) {
                consumer.close();
            }
        }

        @Override
        public void onPartitionsAssigned(Collection<TopicPartition> partitions) {
            consumer.pause(partitions);
            change(this, List.of(), partitions);
        }

        @Override
        public void onPartitionsRevoked(Collection<TopicPartition> partitions) {
            change(this, partitions, List.of());
        }
    }
}
