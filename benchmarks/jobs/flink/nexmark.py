"""Nexmark's queries in Flink SQL, with the columns and final results of ours. Flink cannot run q6."""

_BANDS = ["price < 10000", "price >= 10000 AND price < 1000000", "price >= 1000000"]
_ACTIVITY = ", ".join(
    f"COUNT({what}){where}"
    for where in ["", *(f" FILTER (WHERE {band})" for band in _BANDS)]
    for what in ("*", "DISTINCT bidder", "DISTINCT auction")
)
_BID = "auction, bidder, price, t, extra"
_WHOLE_BID = "auction, bidder, price, channel, url, t, extra"
_WINDOW = "window_start, window_end"
_TEN_SECONDS = "TUMBLE(TABLE {}, DESCRIPTOR(t), INTERVAL '10' SECOND)"
_DAYS = "TUMBLE(TABLE bid, DESCRIPTOR(t), INTERVAL '1' DAY)"
_LONGEST_AUCTION = "INTERVAL '10' SECOND"
"""It bounds the joins of bids to auctions, as in our queries, so that Flink too can forget old rows."""
_IN_TIME = f"""auction a JOIN bid b ON a.id = b.auction
    AND b.t BETWEEN a.t AND a.t + {_LONGEST_AUCTION} AND b.`time` <= a.expires"""
_HOPS = f"""SELECT {_WINDOW}, auction, COUNT(*) AS bids
    FROM HOP(TABLE bid, DESCRIPTOR(t), INTERVAL '2' SECOND, INTERVAL '10' SECOND) GROUP BY {_WINDOW}, auction"""

QUERIES = {
    0: f"SELECT {_BID} FROM bid",
    1: "SELECT auction, bidder, price * 0.908 AS euros, t, extra FROM bid",
    2: "SELECT auction, price FROM bid WHERE MOD(auction, 123) = 0",
    3: """SELECT name, city, state, a.id FROM auction a JOIN person p ON seller = p.id
        WHERE category = 10 AND state IN ('OR', 'ID', 'CA')""",
    4: f"""SELECT category, AVG(CAST(won AS DOUBLE)) AS mean
        FROM (SELECT category, MAX(price) AS won FROM {_IN_TIME} GROUP BY id, category) GROUP BY category""",
    5: f"""WITH hops AS ({_HOPS}) SELECT h.window_end, auction, bids
        FROM hops h JOIN (SELECT {_WINDOW}, MAX(bids) AS most FROM hops GROUP BY {_WINDOW}) m
        ON h.window_start = m.window_start AND h.window_end = m.window_end AND bids = most""",
    7: f"""SELECT {_BID} FROM (SELECT * FROM {_TEN_SECONDS.format("bid")}) b
        JOIN (SELECT {_WINDOW}, MAX(price) AS most FROM {_TEN_SECONDS.format("bid")} GROUP BY {_WINDOW}) m
        ON b.window_start = m.window_start AND b.window_end = m.window_end AND price = most""",
    8: f"""SELECT id, name, p.window_start
        FROM (SELECT id, name, {_WINDOW} FROM {_TEN_SECONDS.format("person")} GROUP BY id, name, {_WINDOW}) p
        JOIN (SELECT seller, {_WINDOW} FROM {_TEN_SECONDS.format("auction")} GROUP BY seller, {_WINDOW}) a
        ON id = seller AND p.window_start = a.window_start AND p.window_end = a.window_end""",
    9: f"""SELECT id, item, seller, category, price, bidder, TO_TIMESTAMP_LTZ(bid_time, 3) AS t FROM (
        SELECT id, item, seller, category, price, bidder, b.`time` AS bid_time,
            ROW_NUMBER() OVER (PARTITION BY id ORDER BY price DESC, b.`time`) AS place FROM {_IN_TIME})
        WHERE place = 1""",
    10: f"SELECT {_BID}, CAST(t AS DATE) AS dated, HOUR(t) * 100 + MINUTE(t) AS timed FROM bid",
    11: f"""SELECT {_WINDOW}, bidder, COUNT(*) AS bids
        FROM SESSION(TABLE bid PARTITION BY bidder, DESCRIPTOR(t), INTERVAL '10' SECOND) GROUP BY {_WINDOW}, bidder""",
    12: f"""WITH arrived AS (SELECT bidder, PROCTIME() AS t FROM bid)
        SELECT {_WINDOW}, bidder, COUNT(*) AS bids FROM {_TEN_SECONDS.format("arrived")} GROUP BY {_WINDOW}, bidder""",
    13: """SELECT * FROM (SELECT auction, bidder, price, t, side_input(MOD(auction, 10000)) AS side FROM bid)
        WHERE side IS NOT NULL""",
    14: """SELECT auction, bidder, euros, t, extra, CASE WHEN HOUR(t) BETWEEN 8 AND 18 THEN 'day'
        WHEN HOUR(t) <= 6 OR HOUR(t) >= 20 THEN 'night' ELSE 'other' END AS part, count_char(extra, 'c') AS c_count
        FROM (SELECT *, price * 0.908e0 AS euros FROM bid) WHERE euros > 1000000 AND euros < 50000000""",
    15: f"SELECT {_WINDOW}, {_ACTIVITY} FROM {_DAYS} GROUP BY {_WINDOW}",
    16: f"""SELECT {_WINDOW}, channel, TO_TIMESTAMP_LTZ(MAX(`time`), 3), {_ACTIVITY}
        FROM {_DAYS} GROUP BY {_WINDOW}, channel""",
    17: f"""SELECT {_WINDOW}, auction, COUNT(*), {", ".join(f"COUNT(*) FILTER (WHERE {band})" for band in _BANDS)},
        MIN(price), MAX(price), AVG(CAST(price AS DOUBLE)), SUM(price) FROM {_DAYS} GROUP BY {_WINDOW}, auction""",
    18: f"""SELECT {_WHOLE_BID}
        FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY bidder, auction ORDER BY t DESC) AS place FROM bid)
        WHERE place = 1""",
    19: f"""SELECT {_WHOLE_BID}, place
        FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY auction ORDER BY price DESC) AS place FROM bid)
        WHERE place <= 10""",
    20: f"""SELECT auction, bidder, price, channel, url, TO_TIMESTAMP_LTZ(b.`time`, 3) AS t, b.extra, item, description,
        initial_bid, reserve, TO_TIMESTAMP_LTZ(a.`time`, 3) AS opened, TO_TIMESTAMP_LTZ(expires, 3) AS expires,
        seller, category, a.extra AS more FROM bid b JOIN auction a
        ON auction = id AND b.t BETWEEN a.t - {_LONGEST_AUCTION} AND a.t + {_LONGEST_AUCTION} WHERE category = 10""",
    21: """SELECT * FROM (SELECT auction, bidder, price, channel, CASE LOWER(channel) WHEN 'apple' THEN '0'
        WHEN 'google' THEN '1' WHEN 'facebook' THEN '2' WHEN 'baidu' THEN '3'
        ELSE REGEXP_EXTRACT(url, '(&|^)channel_id=([^&]*)', 2) END AS id FROM bid) WHERE id IS NOT NULL""",
    22: """SELECT auction, bidder, price, channel,
        SPLIT_INDEX(url, '/', 3), SPLIT_INDEX(url, '/', 4), SPLIT_INDEX(url, '/', 5) FROM bid""",
}
