import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.JsonParser;
import com.fasterxml.jackson.core.JsonToken;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.io.Writer;
import java.net.InetSocketAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.CountDownLatch;
import org.apache.storm.Config;
import org.apache.storm.LocalCluster;
import org.apache.storm.shade.org.apache.zookeeper.server.NIOServerCnxnFactory;
import org.apache.storm.shade.org.apache.zookeeper.server.ZooKeeperServer;
import org.apache.storm.spout.SpoutOutputCollector;
import org.apache.storm.task.OutputCollector;
import org.apache.storm.task.TopologyContext;
import org.apache.storm.topology.OutputFieldsDeclarer;
import org.apache.storm.topology.TopologyBuilder;
import org.apache.storm.topology.base.BaseRichBolt;
import org.apache.storm.topology.base.BaseRichSpout;
import org.apache.storm.tuple.Fields;
import org.apache.storm.tuple.Tuple;
import org.apache.storm.tuple.Values;

/**
 * The reference job on Apache Storm, in local mode: `HotAuctions FILE OUT`. It writes CSV.
 *
 * <p>It has no ackers and batches its queues, which is Storm at its quickest. The bolt keeps
 * running totals, since Storm's windowed bolts hold every tuple and close windows by a timer.
 */
public class HotAuctions {
    private static final long WINDOW_MS = 10_000, MAX_DELAY_MS = 2_000, END_OF_TIME = Long.MAX_VALUE;
    private static final CountDownLatch DONE = new CountDownLatch(1);

    public static void main(String[] arguments) throws Exception {
        Path out = Path.of(arguments[1]);
        Files.createDirectory(out.resolve("auctions"));
        // The local cluster's own ZooKeeper would listen on every interface.
        var zookeeper = new NIOServerCnxnFactory();
        zookeeper.configure(new InetSocketAddress("127.0.0.1", 0), 0);
        zookeeper.startup(new ZooKeeperServer(out.resolve("zk").toFile(), out.resolve("zk").toFile(), 2000));
        var cluster = new LocalCluster.Builder()
                .withSupervisors(1)
                .withDaemonConf(Config.STORM_ZOOKEEPER_SERVERS, List.of("127.0.0.1"))
                .withDaemonConf(Config.STORM_ZOOKEEPER_PORT, zookeeper.getLocalPort())
                .withDaemonConf(Config.STORM_LOCAL_HOSTNAME, "127.0.0.1")
                .build();

        var topology = new TopologyBuilder();
        topology.setSpout("bids", new Bids(arguments[0]));
        topology.setBolt("totals", new Totals(out.resolve("auctions/all.csv").toString()))
                .fieldsGrouping("bids", new Fields("auction"));
        var settings = new Config();
        settings.setNumAckers(0);
        settings.put(Config.TOPOLOGY_PRODUCER_BATCH_SIZE, 1000);
        settings.put(Config.TOPOLOGY_STATS_SAMPLE_RATE, 0.001);
        settings.put(Config.TOPOLOGY_DISABLE_LOADAWARE_MESSAGING, true);
        cluster.submitTopology("hot-auctions", settings, topology.createTopology());
        DONE.await();
        Runtime.getRuntime().halt(0); // An orderly end waits for many seconds, and does no part of the job.
    }

    static class Bids extends BaseRichSpout {
        private static final JsonFactory JSON = new JsonFactory();
        private final String path;
        private transient BufferedReader lines;
        private transient SpoutOutputCollector collector;

        Bids(String path) {
            this.path = path;
        }

        public void declareOutputFields(OutputFieldsDeclarer declarer) {
            declarer.declare(new Fields("auction", "price", "ts"));
        }

        public void open(Map<String, Object> settings, TopologyContext context, SpoutOutputCollector collector) {
            this.collector = collector;
            try {
                lines = Files.newBufferedReader(Path.of(path));
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
        }

        /** Reads until it has emitted, since Storm takes a call with no tuple as a reason to sleep. */
        public void nextTuple() {
            try {
                while (lines != null) {
                    String line = lines.readLine();
                    if (line == null) {
                        lines = null;
                        collector.emit(new Values(0L, 0L, END_OF_TIME));
                        collector.flush();
                    } else if (emit(line)) {
                        return;
                    }
                }
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
        }

        private boolean emit(String line) throws IOException {
            long auction = 0, price = 0, ts = 0;
            try (JsonParser parser = JSON.createParser(line)) {
                parser.nextToken();
                while (parser.nextToken() == JsonToken.FIELD_NAME) {
                    String name = parser.currentName();
                    parser.nextToken();
                    switch (name) {
                        case "auction" -> auction = parser.getLongValue();
                        case "price" -> price = parser.getLongValue();
                        case "ts" -> ts = parser.getLongValue();
                        default -> parser.skipChildren();
                    }
                }
            }
            if (price >= 100) {
                collector.emit(new Values(auction, price, ts));
            }
            return price >= 100;
        }
    }

    static class Totals extends BaseRichBolt {
        private final String path;
        /** By window's start, then by auction: the count, the sum and the maximum. */
        private final TreeMap<Long, Map<Long, long[]>> windows = new TreeMap<>();
        private transient Writer file;

        Totals(String path) {
            this.path = path;
        }

        public void declareOutputFields(OutputFieldsDeclarer declarer) {}

        public void prepare(Map<String, Object> settings, TopologyContext context, OutputCollector collector) {
            try {
                file = Files.newBufferedWriter(Path.of(path));
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
        }

        public void execute(Tuple bid) {
            long price = bid.getLong(1), ts = bid.getLong(2);
            try {
                closeWindows(ts - MAX_DELAY_MS);
                if (ts == END_OF_TIME) {
                    file.close();
                    DONE.countDown();
                    return;
                }
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
            var window = windows.computeIfAbsent(ts - ts % WINDOW_MS, start -> new HashMap<>());
            long[] totals = window.computeIfAbsent(bid.getLong(0), auction -> new long[3]);
            totals[0]++;
            totals[1] += price;
            totals[2] = Math.max(totals[2], price);
        }

        private void closeWindows(long watermark) throws IOException {
            while (!windows.isEmpty() && windows.firstKey() + WINDOW_MS <= watermark) {
                var window = windows.pollFirstEntry();
                for (var auction : window.getValue().entrySet()) {
                    long[] totals = auction.getValue();
                    file.write(window.getKey() + "," + auction.getKey() + ",");
                    file.write(totals[0] + "," + totals[1] + "," + totals[2] + "\n");
                }
            }
        }
    }
}
