-- What debezium.rs does to its database. Copies of the table are compared with the database after each stage.

-- stage: snapshot
CREATE TABLE stages (number serial PRIMARY KEY);
CREATE TABLE items (
  id int PRIMARY KEY, small smallint, medium int, large bigint, price numeric(12, 2), wide numeric(38, 10),
  amount numeric, ratio real, measure double precision, active boolean, name text, photo bytea, born date,
  opens time, seen timestamp, seen_ms timestamp(3), paid timestamptz, token uuid, details jsonb, counts int[],
  tags text[], prices numeric(8, 3)[]
);
-- These values are stored out of line without being compressed, so that a few kilobytes are enough to be TOASTed.
ALTER TABLE items ALTER name SET STORAGE EXTERNAL, ALTER photo SET STORAGE EXTERNAL, ALTER details SET STORAGE EXTERNAL;

CREATE FUNCTION item(n int) RETURNS items LANGUAGE sql AS $$
  SELECT n, (n * 7 - 300)::smallint, n * 100003, n * 9007199254740993 / 11, n * 1.25 - 40, n / 7.0, round(n / 3.0, n % 7),
    (n / 10.0)::real, n / 3.0::float8, n % 2 = 0, 'item ' || n, sha256(n::text::bytea), date '1969-11-01' + n,
    time '00:00' + n * interval '7 minutes 1.000123 seconds', timestamp '1969-12-25' + n * interval '1 day 0.000007 s',
    timestamp '2026-01-31' + n * interval '1.001 s', timestamptz '2026-03-29 00:00+02' + n * interval '9 minutes 0.25 s',
    md5(n::text)::uuid, jsonb_build_object('n', n, 'list', jsonb_build_array(n / 4.0, 'two', null)), ARRAY[n, NULL, -n],
    ARRAY['a' || n, '', NULL], ARRAY[n / 8.0]::numeric(8, 3)[]
$$;
CREATE PROCEDURE add_extremes(first int) LANGUAGE sql AS $$
  INSERT INTO items (id) VALUES (first);
  INSERT INTO items VALUES
    (first + 1, -32768, -2147483648, -9223372036854775808, -9999999999.99, -9999999999999999999999999999.9999999999,
     -123456789012345678.000000000001, '-3.4028235e38', '-1.7976931348623157e308', false, '', '', '1600-02-29',
     '00:00:00', '1600-02-29 00:00:00.000001', '1969-12-31 23:59:59.999', '1900-01-01 00:00:00Z',
     '00000000-0000-0000-0000-000000000000', '[]', '{}', '{}', '{}'),
    (first + 2, 32767, 2147483647, 9223372036854775807, 9999999999.99, 9999999999999999999999999999.9999999999,
     1e20, '1e-45', '5e-324', true, E'"null"\t\\ 日本 🙂\n', '\x00ff', '9999-12-31',
     '23:59:59.999999', '9999-12-31 23:59:59.999999', '2026-01-01', '2262-04-12 00:00:00.000001Z',
     'ffffffff-ffff-ffff-ffff-ffffffffffff', '{"big": 12345678901234567890.123456789, "é": {}}', '{NULL}', '{"NULL"}',
     '{NULL,-0.001}');
  INSERT INTO items (id, price, amount, ratio, measure, details) VALUES (first + 3, 0, 0, 'NaN', '-Infinity', '"text"');
$$;
INSERT INTO items SELECT (item(n)).* FROM generate_series(1, 40) n;
CALL add_extremes(1000);

-- stage: inserts, updates and deletes
INSERT INTO items SELECT (item(n)).* FROM generate_series(41, 100) n;
CALL add_extremes(2000);
UPDATE items SET price = price * 2, name = upper(name), counts = counts || 1 WHERE id % 3 = 0 AND id < 1000;
UPDATE items SET name = NULL, paid = NULL, tags = NULL WHERE id % 10 = 1 AND id < 1000;
DELETE FROM items WHERE id % 7 = 0;
INSERT INTO items SELECT (item(n)).* FROM generate_series(14, 28, 14) n;

-- stage: changed keys
UPDATE items SET id = id + 500 WHERE id BETWEEN 1 AND 12;
UPDATE items SET id = 2 WHERE id = 503;

-- stage: unchanged TOASTed values
UPDATE items SET name = repeat(md5(id::text), 300), photo = repeat(md5(id::text), 300)::bytea,
  details = jsonb_build_object('text', repeat(md5(id::text), 300)) WHERE id IN (50, 51, 52);
UPDATE items SET small = 1 WHERE id IN (50, 51, 52);
UPDATE items SET small = 2, name = repeat('another ', 1000) WHERE id = 51;
UPDATE items SET small = 3 WHERE id = 51;

-- stage: an added column
ALTER TABLE items ADD note text;
UPDATE items SET note = 'note ' || id WHERE id BETWEEN 20 AND 30;

-- stage: added columns with defaults
ALTER TABLE items ADD state text NOT NULL DEFAULT 'new', ADD fee numeric(6, 2) DEFAULT 1.5;
UPDATE items SET state = 'sold', fee = 0.25 WHERE id BETWEEN 25 AND 34;
INSERT INTO items (id, name) VALUES (200, 'with the defaults');

-- stage: a widened key
DROP FUNCTION item;
ALTER TABLE items ALTER id TYPE bigint;
INSERT INTO items (id, name) VALUES (9007199254740993, 'beyond an int');
UPDATE items SET medium = -medium WHERE id BETWEEN 30 AND 60;
DELETE FROM items WHERE id BETWEEN 55 AND 75;

-- stage: TRUNCATE
BEGIN;
INSERT INTO items (id, name) SELECT n, 'just before' FROM generate_series(300, 320) n;
TRUNCATE items;
INSERT INTO items (id, name, price) SELECT n, 'just after', n FROM generate_series(90, 305, 5) n;
COMMIT;
CALL add_extremes(3000);
