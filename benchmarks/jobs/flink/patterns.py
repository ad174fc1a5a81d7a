"""Pattern queries over Nexmark's bids, in the one text that both engines run.

Each has one right answer: it has a WITHIN, and no two of its matches can start at the same row.
"""


def _matches(key: str, measures: str, skip: str, pattern: str, seconds: int, define: str) -> str:
    return f"""bid MATCH_RECOGNIZE (PARTITION BY {key} ORDER BY t MEASURES {measures} AFTER MATCH SKIP {skip}
        PATTERN ({pattern}) WITHIN INTERVAL '{seconds}' SECOND DEFINE {define})"""


_RAISES = _matches(
    "auction",
    "opening.price AS opened, LAST(raise.price) AS reached, MATCH_ROWTIME(t) AS matched",
    "TO NEXT ROW",
    "opening raise{3}",
    10,
    "raise AS price > LAST(price, 1)",
)
_DIPS = _matches(
    "auction",
    "top.`time` AS began, top.price AS top, LAST(down.price) AS bottom, COUNT(down.price) AS steps, up.bidder AS buyer",
    "TO LAST up",
    "top down+ up",
    10,
    "down AS price < LAST(price, 1), up AS up.price > down.price",
)
_SPREES = _matches(
    "bidder",
    "FIRST(cheap.`time`) AS began, COUNT(*) AS bids, SUM(cheap.price) AS spent, AVG(cheap.price) AS usual",
    "PAST LAST ROW",
    "cheap{3,} dear",
    30,
    "cheap AS SUM(cheap.price) < 20000000, dear AS dear.price > 10 * AVG(cheap.price)",
)
_SWITCHES = _matches(
    "bidder",
    "google.`time` AS began, google.url AS url, apple.price AS price",
    "PAST LAST ROW",
    "google meanwhile*? apple",
    5,
    "google AS channel = 'Google', apple AS channel = 'Apple' AND price > 1000000",
)

PATTERNS = {
    "three raises in a row, counted in windows": f"""WITH raises AS (SELECT * FROM {_RAISES})
        SELECT auction, COUNT(*) AS runs, MAX(reached - opened) AS most
        FROM TUMBLE(TABLE raises, DESCRIPTOR(matched), INTERVAL '10' SECOND)
        GROUP BY window_start, window_end, auction""",
    "dips in price": f"SELECT * FROM {_DIPS}",
    "running sums and means in conditions": f"SELECT * FROM {_SPREES}",
    "one event and then another, with any between": f"SELECT * FROM {_SWITCHES}",
}
