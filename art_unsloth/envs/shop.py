"""The generated database of the `sql` task."""

import random
import sqlite3
from contextlib import closing

_FIRST = ["Ana", "Ben", "Chloe", "Dev", "Emma", "Finn", "Grace", "Hugo", "Ivy", "Jack"]
_LAST = ["Berg", "Costa", "Diaz", "Ito", "Khan", "Moreau", "Novak", "Okafor"]
_CITIES = ["Accra", "Bergen", "Cusco", "Delhi", "Graz", "Kyoto", "Lyon", "Perth", "Porto", "Quito"]
_COLOURS = ["black", "blue", "green", "grey", "red", "white"]
_GOODS = {
    "garden": ["hose", "rake", "spade"],
    "kitchen": ["bowl", "kettle", "pan"],
    "office": ["chair", "lamp", "stapler"],
    "travel": ["backpack", "tent", "torch"],
}
_STATUSES = ["cancelled", "delivered", "packed", "returned", "shipped"]
_TABLES = """
CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT, city TEXT, age INTEGER);
CREATE TABLE products (
    id INTEGER PRIMARY KEY, name TEXT, category TEXT, price INTEGER, stock INTEGER
);
CREATE TABLE orders (
    id INTEGER PRIMARY KEY, customer_id INTEGER REFERENCES customers (id),
    product_id INTEGER REFERENCES products (id), quantity INTEGER, status TEXT
);
"""


def generate_shop(seed: int) -> bytes:
    rng = random.Random(seed)
    customers = [
        (f"{first} {last}", rng.choice(_CITIES), rng.randint(18, 85))
        for first in _FIRST
        for last in _LAST
    ]
    products = [
        (f"{colour} {item}", category, rng.randint(5, 400), rng.randint(0, 900))
        for category, items in _GOODS.items()
        for item in items
        for colour in _COLOURS
    ]
    orders = [
        (
            *(rng.randint(1, len(customers)), rng.randint(1, len(products))),
            *(rng.randint(1, 60), rng.choice(_STATUSES)),
        )
        for _ in range(1500)
    ]
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(_TABLES)
        connection.executemany("INSERT INTO customers VALUES (NULL, ?, ?, ?)", customers)
        connection.executemany("INSERT INTO products VALUES (NULL, ?, ?, ?, ?)", products)
        connection.executemany("INSERT INTO orders VALUES (NULL, ?, ?, ?, ?)", orders)
        connection.commit()
        return connection.serialize()
