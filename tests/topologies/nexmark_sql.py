"""Nexmark's queries in SQL, over the tables `person`, `auction` and `bid`. Columns are in the order of ours."""

_BANDS = ["price < 10000", "price >= 10000 AND price < 1000000", "price >= 1000000"]
_DAY = "date_trunc('day', time) AS day, day + INTERVAL 1 DAY"
_TEN = "time_bucket(INTERVAL 10 SECOND, {})"
_ACTIVITY = ", ".join(
    f"count({what}) FILTER ({band})"
    for band in ["true", *_BANDS]
    for what in ("*", "DISTINCT bidder", "DISTINCT auction")
)
_SALES = """WITH sale AS (
    SELECT id, item, seller, category, price, bidder, b.time, max(b.time) OVER (PARTITION BY id) AS ended
    FROM auction a JOIN bid b ON id = auction AND b.time BETWEEN a.time AND expires
    QUALIFY row_number() OVER (PARTITION BY id ORDER BY price DESC, b.time) = 1)"""

SQL = {
    0: "SELECT auction, bidder, price, time, extra FROM bid",
    1: "SELECT auction, bidder, price * 0.908, time, extra FROM bid",
    2: "SELECT auction, price FROM bid WHERE auction % 123 = 0",
    3: """SELECT name, city, state, a.id FROM auction a JOIN person p ON seller = p.id
        WHERE category = 10 AND state IN ('OR', 'ID', 'CA')""",
    4: f"{_SALES} SELECT category, avg(price) FROM sale GROUP BY ALL",
    5: """SELECT time_bucket(INTERVAL 2 SECOND, time) + to_seconds(2 * hop) AS ends, auction, count(*) AS bids
        FROM bid, range(1, 6) hops(hop) GROUP BY 1, 2 QUALIFY bids = max(bids) OVER (PARTITION BY ends)""",
    6: f"""{_SALES} SELECT seller, id, avg(price) OVER (PARTITION BY seller ORDER BY ended ROWS 9 PRECEDING)
        FROM sale""",
    7: f"""SELECT auction, bidder, price, time, extra FROM bid
        QUALIFY price = max(price) OVER (PARTITION BY {_TEN.format("time")})""",
    8: f"""SELECT DISTINCT p.id, name, {_TEN.format("p.time")} FROM person p
        JOIN auction a ON p.id = seller AND {_TEN.format("p.time")} = {_TEN.format("a.time")}""",
    9: f"{_SALES} SELECT * EXCLUDE (ended) FROM sale",
    10: "SELECT auction, bidder, price, time, extra, time::DATE, strftime(time, '%H%M')::BIGINT FROM bid",
    11: """WITH marked AS (SELECT bidder, time,
            coalesce(time - lag(time) OVER (PARTITION BY bidder ORDER BY time) >= INTERVAL 10 SECOND, true) AS opens
            FROM bid),
        numbered AS (SELECT *, sum(opens::INT) OVER (PARTITION BY bidder ORDER BY time) AS session FROM marked)
        SELECT min(time), max(time) + INTERVAL 10 SECOND, bidder, count(*) FROM numbered GROUP BY bidder, session""",
    12: f"SELECT {_TEN.format('arrived')} AS opens, opens + INTERVAL 10 SECOND, bidder, count(*) FROM bid GROUP BY ALL",
    13: """SELECT auction, bidder, price, time, key::VARCHAR FROM bid
        JOIN range(10000) side(key) ON auction % 10000 = key""",
    14: """SELECT auction, bidder, price * 0.908::DOUBLE AS euros, time, extra,
        CASE WHEN hour(time) BETWEEN 8 AND 18 THEN 'day' WHEN hour(time) IN (7, 19) THEN 'other' ELSE 'night' END,
        length(extra) - length(replace(extra, 'c', '')) FROM bid WHERE euros > 1000000 AND euros < 50000000""",
    15: f"SELECT {_DAY}, {_ACTIVITY} FROM bid GROUP BY ALL",
    16: f"SELECT {_DAY}, channel, max(time), {_ACTIVITY} FROM bid GROUP BY ALL",
    17: f"""SELECT {_DAY}, auction, count(*), {", ".join(f"count(*) FILTER ({band})" for band in _BANDS)},
        min(price), max(price), avg(price), sum(price)::BIGINT FROM bid GROUP BY ALL""",
    18: "SELECT * FROM bid QUALIFY row_number() OVER (PARTITION BY bidder, auction ORDER BY time DESC) = 1",
    19: """SELECT *, row_number() OVER (PARTITION BY auction ORDER BY price DESC, time) AS place FROM bid
        QUALIFY place <= 10""",
    20: "SELECT b.*, a.* EXCLUDE (id) FROM bid b JOIN auction a ON auction = id WHERE category = 10",
    21: """SELECT auction, bidder, price, channel,
        CASE lower(channel) WHEN 'apple' THEN '0' WHEN 'google' THEN '1' WHEN 'facebook' THEN '2' WHEN 'baidu' THEN '3'
        ELSE nullif(regexp_extract(url, '(&|^)channel_id=([^&]*)', 2), '') END AS id FROM bid WHERE id IS NOT NULL""",
    22: """SELECT auction, bidder, price, channel,
        split_part(url, '/', 4), split_part(url, '/', 5), split_part(url, '/', 6) FROM bid""",
}
