"""Jobs that outlast the collector: their records and timelines, and the SQLite file that holds them."""
