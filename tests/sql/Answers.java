import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.ObjectMapper;
import org.apache.flink.table.api.EnvironmentSettings;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.types.Row;

/** Reads an expression from each line, and prints Flink's type and value for it as JSON. Arguments are settings. */
public class Answers {
    static final int BATCH = 48;
    static final ObjectMapper JSON = new ObjectMapper();
    static TableEnvironment tables;

    public static void main(String[] arguments) throws Exception {
        var settings = new Configuration();
        for (String argument : arguments) {
            settings.setString(argument.split("=", 2)[0], argument.split("=", 2)[1]);
        }
        tables = TableEnvironment.create(
                EnvironmentSettings.newInstance().inStreamingMode().withConfiguration(settings).build());
        var valid = new ArrayList<String>();
        for (String text : new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8)).lines().toList()) {
            try {
                tables.sqlQuery("SELECT " + text);
                valid.add(text);
            } catch (Exception | AssertionError refusal) {
                print(text, "REFUSED", null);
            }
        }
        for (int at = 0; at < valid.size(); at += BATCH) {
            answer(valid.subList(at, Math.min(at + BATCH, valid.size())));
        }
        System.exit(0);
    }

    /** One job answers many, and the ones that fail are found by halving. */
    static void answer(List<String> texts) throws Exception {
        var table = tables.sqlQuery("SELECT " + String.join(", ", texts));
        Row row;
        try (var rows = table.execute().collect()) {
            row = rows.next();
        } catch (Exception | AssertionError failure) {
            if (texts.size() == 1) {
                print(texts.get(0), "FAILS", null);
            } else {
                answer(texts.subList(0, texts.size() / 2));
                answer(texts.subList(texts.size() / 2, texts.size()));
            }
            return;
        }
        for (int at = 0; at < texts.size(); at++) {
            String type = table.getResolvedSchema().getColumnDataTypes().get(at).toString();
            print(texts.get(at), type.replace(" NOT NULL", ""), plain(row.getField(at)));
        }
    }

    static Object plain(Object value) {
        var items = new ArrayList<Object>();
        if (value instanceof Row row) {
            for (int at = 0; at < row.getArity(); at++) {
                items.add(plain(row.getField(at)));
            }
            return items;
        } else if (value instanceof Object[] array) {
            for (Object item : array) {
                items.add(plain(item));
            }
            return items;
        } else if (value instanceof byte[] bytes) {
            return new String(bytes, StandardCharsets.UTF_8);
        }
        return value == null ? null : value.toString();
    }

    static void print(String text, String type, Object value) throws Exception {
        System.out.write((JSON.writeValueAsString(new Object[] {text, type, value}) + "\n").getBytes(StandardCharsets.UTF_8));
    }
}
