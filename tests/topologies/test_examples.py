"""The jobs on advertisements, sensors, payments, orders and web requests, each against DuckDB."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.suite.formats import AccessLog, Orders
from streamgpu.topologies import advertising, fraud, revenue_by_category, route_latency, sensor_anomalies
from streamgpu.topologies.generated import Generated
from tests.harness import bag, rows


def printed(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def as_json(duck, table, path):
    duck.register("given", table)
    duck.execute(f"COPY given TO '{path}' (FORMAT json)")
    return str(path)


def test_views_are_counted_by_campaign(tmp_path, duck, capsys):
    events = as_json(duck, Generated(advertising.made_up_events, 120_000).table(), tmp_path / "events.json")
    ads = as_json(duck, advertising.MADE_UP_ADS.slice(25), tmp_path / "ads.json")
    advertising.build(events, ads=ads).run(device="cpu")
    expected = duck.execute(
        """SELECT strftime(epoch_ms(event_time // 10000 * 10000), '%H:%M:%S'), campaign_id, count(*)
        FROM read_json(?) JOIN read_json(?) USING (ad_id) WHERE event_type = 'view' GROUP BY ALL ORDER BY ALL""",
        [events, ads],
    ).fetchall()
    ours = sorted((row["window_start"][11:19], row["campaign_id"], row["views"]) for row in printed(capsys))
    assert ours == expected and len(ours) == 2 * 98


def written(folder, *columns):
    return pq.read_table(folder).select(columns)


def test_nested_orders_give_exact_revenue_by_category(tmp_path, duck):
    lines = next(Orders(500).lines()).to_pylist()
    item = (
        '{"price": 9999999999.99, "quantity": 2000000000, "category": null}, {"category": "caf\\u00e9", "price": 0.1}'
    )
    lines += [f'{{"items": {items}, "placed": "2023-11-15T00:00:00+01:00"}}\n' for items in ("[]", "null", f"[{item}]")]
    (source := tmp_path / "orders.jsonl").write_text("".join(lines))
    revenue_by_category.build(str(source), str(tmp_path / "out")).run(device="cpu")
    expected = duck.execute(
        """SELECT epoch_ms(date_trunc('hour', placed)), item.category,
            sum(item.quantity), sum(item.price::DECIMAL(24, 2) * item.quantity)
        FROM (SELECT placed, unnest(items) AS item FROM read_json(?, columns = {
            placed: 'TIMESTAMPTZ', items: 'STRUCT(category VARCHAR, quantity INTEGER, price DECIMAL(12, 2))[]'}))
        GROUP BY ALL""",
        [str(source)],
    ).fetchall()
    assert bag(written(tmp_path / "out", "window_start", "category", "units", "revenue")) == Counter(expected)
    assert len(expected) == 14 + 2


def test_an_nginx_log_gives_the_exact_p95_by_route(tmp_path, duck, capsys):
    lines = next(AccessLog(45_000).lines()).to_pylist()[::20]
    scan = '10.0.0.9 - - [14/Nov/2023:22:13:21 +0100] "\\x16\\x03\\x01" 400 150 "-" "-" 0.001\n'
    (source := tmp_path / "access.log").write_text("".join([*lines[:9], scan, *lines[9:]]))
    report = route_latency.build(str(source), str(tmp_path / "out")).run(device="cpu")
    expected = duck.execute(
        """SELECT epoch_ms(date_trunc('minute', strptime(column03 || column04, '[%d/%b/%Y:%H:%M:%S%z]'))),
            split_part(split_part(column05, ' ', 2), '?', 1), count(*), quantile_cont(column10, 0.95)
        FROM read_csv(?, sep = ' ', quote = '"', header = false) WHERE column05 LIKE '% HTTP/%' GROUP BY ALL""",
        [str(source)],
    ).fetchall()
    found = rows(written(tmp_path / "out", "window_start", "route", "requests", "p95"))
    assert sorted(found) == [(*row[:3], pytest.approx(row[3], rel=1e-12)) for row in sorted(expected)]
    assert len({row[0] for row in expected}) == 2
    assert report.rows_rejected == 1 and printed(capsys)[0]["origin"].endswith("access.log:10")


def test_payments_are_scored_on_their_cards_history(tmp_path, duck, capsys):
    payments = as_json(duck, Generated(fraud.made_up_payments, 20_000).table(), tmp_path / "payments.json")
    fraud.build(payments).run(device="cpu")
    expected = duck.execute(
        """WITH features AS (
            SELECT ts, ln(amount / avg(amount) OVER (card ROWS 19 PRECEDING)) AS size,
                count(*) OVER (card RANGE 599999 PRECEDING) AS burst,
                radians(lat) AS here, radians(lag(lat) OVER card) AS there, radians(lon - lag(lon) OVER card) AS east,
                greatest((ts - lag(ts) OVER card) / 3600000, 1 / 60) AS hours
            FROM read_json(?) WINDOW card AS (PARTITION BY card ORDER BY ts))
        SELECT ts, 1 / (1 + exp(14 - 2 * size - 0.5 * burst - 1.2 * CASE WHEN there IS NULL THEN 0 ELSE
            ln(1 + 6371 * acos(least(1, sin(here) * sin(there) + cos(here) * cos(there) * cos(east))) / hours) END))
            AS risk
        FROM features WHERE risk > 0.5 ORDER BY ts""",
        [payments],
    ).fetchall()
    assert len(expected) > 10
    np.testing.assert_allclose(sorted((row["ts"], row["risk"]) for row in printed(capsys)), expected, rtol=0, atol=1e-9)


@pytest.mark.slow
def test_the_anomaly_job_reports_the_windows_found_and_its_false_alarms(shared_data, duck, capsys):
    folder = shared_data / "anomalies"
    sensor_anomalies.build(str(folder)).run(device="cpu")
    labels = json.loads((folder / "anomaly_windows.json").read_text())
    spans = [(name.split("/")[1][:-4], *span) for name, each in labels.items() for span in each]
    duck.register("labels", pa.table(list(zip(*spans, strict=True)), names=["sensor", "opens", "closes"]))
    expected = duck.execute(
        """WITH readings AS (
            SELECT parse_filename(filename, true) AS sensor, timestamp, value, row_number() OVER () AS line
            FROM read_csv(?, filename = true, types = {'value': 'DOUBLE'})),
        judged AS (
            SELECT *, count(*) OVER past = 288
                AND abs(value - avg(value) OVER past) > 4 * stddev(value) OVER past AS alarm
            FROM readings
            WINDOW past AS (PARTITION BY sensor ORDER BY timestamp, line ROWS BETWEEN 288 PRECEDING AND 1 PRECEDING))
        SELECT j.sensor, count(*), count(DISTINCT opens), count(DISTINCT opens) FILTER (alarm), count(*) FILTER (alarm),
            count(*) FILTER (alarm AND opens IS NULL)
        FROM judged j LEFT JOIN labels l
            ON j.sensor = l.sensor AND timestamp BETWEEN opens::TIMESTAMP AND closes::TIMESTAMP
        GROUP BY ALL ORDER BY ALL""",
        [str(folder / "*.csv")],
    ).fetchall()
    assert sorted(tuple(row.values()) for row in printed(capsys)) == expected
    assert sum(row[2] for row in expected) == 26
