import com.sun.management.OperatingSystemMXBean;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.lang.management.ManagementFactory;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.table.api.EnvironmentSettings;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.api.TableResult;
import org.apache.flink.table.functions.ScalarFunction;

/**
 * Runs a script of Flink SQL on a cluster in this process. With no argument it takes a script from each line of its
 * input, and prints what its job cost once it was planned and submitted.
 */
public class Scripts {
    public static void main(String[] arguments) {
        var system = (OperatingSystemMXBean) ManagementFactory.getOperatingSystemMXBean();
        var input = new BufferedReader(new InputStreamReader(System.in));
        try {
            for (String script : arguments.length > 0 ? List.of(arguments) : (Iterable<String>) input.lines()::iterator) {
                Tally.ROWS.set(0);
                TableResult job = submit(script);
                long started = System.nanoTime(), cpuStarted = system.getProcessCpuTime();
                job.await();
                double seconds = (System.nanoTime() - started) / 1e9;
                double cpuSeconds = (system.getProcessCpuTime() - cpuStarted) / 1e9;
                System.out.println("cost " + seconds + " " + cpuSeconds + " " + Tally.ROWS.get());
            }
        } catch (Throwable error) {
            error.printStackTrace();
            System.exit(1);
        }
        System.exit(0);
    }

    /** Settings come first, as `SET name=value`, and the statement that starts the job last. */
    private static TableResult submit(String script) {
        var settings = new Configuration();
        TableEnvironment tables = null;
        TableResult result = null;
        for (String statement : script.split("; ")) {
            if (statement.startsWith("SET ")) {
                String[] pair = statement.substring(4).split("=", 2);
                settings.setString(pair[0], pair[1]);
                continue;
            }
            if (tables == null) {
                tables = TableEnvironment.create(
                        EnvironmentSettings.newInstance().inStreamingMode().withConfiguration(settings).build());
            }
            result = tables.executeSql(statement);
        }
        return result;
    }

    /** Nexmark's fixed table, as a map in the task: the cheapest lookup that Flink can make. */
    public static class SideInput extends ScalarFunction {
        private final Map<Long, String> values = new HashMap<>();

        public SideInput() {
            for (long key = 0; key < 10_000; key++) {
                values.put(key, Long.toString(key));
            }
        }

        public String eval(Long key) {
            return values.get(key);
        }
    }

    public static class CountChar extends ScalarFunction {
        public long eval(String text, String wanted) {
            long count = 0;
            for (int at = text.indexOf(wanted); at >= 0; at = text.indexOf(wanted, at + 1)) {
                count++;
            }
            return count;
        }
    }
}
