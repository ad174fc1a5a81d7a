import java.io.IOException;
import java.io.Writer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Set;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.flink.api.connector.sink2.Sink;
import org.apache.flink.api.connector.sink2.SinkWriter;
import org.apache.flink.api.connector.sink2.WriterInitContext;
import org.apache.flink.configuration.ConfigOption;
import org.apache.flink.table.connector.ChangelogMode;
import org.apache.flink.table.connector.sink.DynamicTableSink;
import org.apache.flink.table.connector.sink.DynamicTableSink.DataStructureConverter;
import org.apache.flink.table.connector.sink.SinkV2Provider;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.factories.DynamicTableSinkFactory;
import org.apache.flink.table.types.DataType;
import org.apache.flink.types.Row;
import org.apache.flink.types.RowKind;

/**
 * The connector 'tally'. It counts the rows that are left once updates are applied and, like Flink's 'blackhole', asks
 * for no retraction before an update. Given a 'path', it instead writes every change there: 1 or -1, then the
 * values, with tabs between.
 */
public class Tally implements DynamicTableSinkFactory {
    static final AtomicLong ROWS = new AtomicLong();

    public String factoryIdentifier() {
        return "tally";
    }

    public Set<ConfigOption<?>> requiredOptions() {
        return Set.of();
    }

    public Set<ConfigOption<?>> optionalOptions() {
        return Set.of();
    }

    public DynamicTableSink createDynamicTableSink(Context context) {
        return new Table(context.getCatalogTable().getOptions().get("path"), context.getPhysicalRowDataType());
    }

    private record Table(String path, DataType type) implements DynamicTableSink {
        public ChangelogMode getChangelogMode(ChangelogMode requested) {
            var mode = ChangelogMode.newBuilder();
            for (RowKind kind : requested.getContainedKinds()) {
                if (path != null || kind != RowKind.UPDATE_BEFORE) {
                    mode.addContainedKind(kind);
                }
            }
            return mode.build();
        }

        public SinkRuntimeProvider getSinkRuntimeProvider(DynamicTableSink.Context context) {
            return SinkV2Provider.of(new Output(path, context.createDataStructureConverter(type)));
        }

        public DynamicTableSink copy() {
            return this;
        }

        public String asSummaryString() {
            return "tally";
        }
    }

    private record Output(String path, DataStructureConverter converter) implements Sink<RowData> {
        public SinkWriter<RowData> createWriter(WriterInitContext context) throws IOException {
            return path == null ? new Counter() : new Logger(Files.newBufferedWriter(Path.of(path)), converter);
        }
    }

    private static class Counter implements SinkWriter<RowData> {
        private long rows;

        public void write(RowData row, SinkWriter.Context context) {
            rows += row.getRowKind() == RowKind.INSERT ? 1 : row.getRowKind() == RowKind.DELETE ? -1 : 0;
        }

        public void flush(boolean ended) {
            ROWS.addAndGet(rows);
            rows = 0;
        }

        public void close() {}
    }

    private record Logger(Writer file, DataStructureConverter converter) implements SinkWriter<RowData> {
        public void write(RowData data, SinkWriter.Context context) throws IOException {
            Row row = (Row) converter.toExternal(data);
            file.write(row.getKind() == RowKind.INSERT || row.getKind() == RowKind.UPDATE_AFTER ? "1" : "-1");
            for (int at = 0; at < row.getArity(); at++) {
                file.write("\t" + row.getField(at));
            }
            file.write("\n");
        }

        public void flush(boolean ended) throws IOException {
            file.flush();
        }

        public void close() throws IOException {
            file.close();
        }
    }
}
