"""Debezium's change events, in JSON and Avro, as the rows of an updating spout."""
