-- Five unlike tables for judging compression, each as `NAME` (fresh) and `NAME_updated`.
-- It needs `sales` (sales.sql) and `pgbench_accounts` (pgbench -i).
SELECT setseed(0.42);
CREATE SCHEMA tables;

CREATE TABLE tables.sales AS SELECT * FROM public.sales LIMIT 600000;
CREATE TABLE tables.pgbench AS SELECT aid AS id, bid, abalance, filler FROM pgbench_accounts;

-- Prose from the server's own catalog. The long articles are compressed by TOAST.
CREATE TEMP TABLE vocabulary AS
SELECT array_agg(word) AS words, count(*)::int AS size
FROM (SELECT regexp_split_to_table(description, ' ') FROM pg_description
      UNION ALL SELECT regexp_split_to_table(concat_ws(' ', short_desc, extra_desc), ' ') FROM pg_settings) t(word);
CREATE TEMP TABLE phrases AS
SELECT g AS number, string_agg(word, ' ' ORDER BY random()) || '.' AS phrase
FROM (SELECT word, (random() * 20000)::int AS g FROM vocabulary, unnest(words) word, generate_series(1, 8)) t
GROUP BY g;
CREATE INDEX ON phrases (number);
ANALYZE phrases;
CREATE TABLE tables.text AS
SELECT id, timestamptz '2024-01-01' + id * interval '7 minutes' AS written, 0 AS views,
       string_agg(phrase, ' ' ORDER BY place) AS body
FROM (SELECT id, place, (random() * 20000)::int AS number
      FROM generate_series(1, 16000) id, generate_series(1, 3 + ((id * 7919 % 100) ^ 3 / 4000)::int) place) t
JOIN phrases USING (number) GROUP BY id;

CREATE TABLE tables.jsonb AS
SELECT g AS id, jsonb_strip_nulls(jsonb_build_object(
           'event', (ARRAY['view', 'click', 'add_to_cart', 'purchase'])[1 + (random() ^ 3 * 3.9)::int % 4],
           'at', timestamptz '2024-01-01' + g * interval '1.3 seconds',
           'user', jsonb_build_object('id', (random() * 50000)::int, 'session', left(md5((g / 9)::text), 16)),
           'path', '/products/' || (random() ^ 2 * 9000)::int,
           'total', CASE WHEN random() < 0.2 THEN round((random() * 300)::numeric, 2) END,
           'tags', (SELECT jsonb_agg('tag' || (random() * 40)::int) FROM generate_series(1, g * 7919::bigint % 4)))) AS document
FROM generate_series(1, 300000) g;

CREATE TABLE tables.series AS
SELECT g::bigint AS id, timestamptz '2024-01-01' + g / 50 * interval '10 seconds' AS measured, g % 50 AS sensor,
       round((20 + g % 50 * 0.3 + 5 * sin(g / 40000.0) + random())::numeric, 1)::real AS temperature,
       (100000 + g % 50 * 40 + random() * 30)::int AS pressure
FROM generate_series(1, 1200000) g;

-- Three rounds that each change half of the rows, in no order, with a vacuum after each.
SELECT unnest(ARRAY[
           format('CREATE TABLE tables.%s_updated AS TABLE tables.%1$s', name),
           format('ALTER TABLE tables.%s ADD PRIMARY KEY (id)', name),
           format('ALTER TABLE tables.%s_updated ADD PRIMARY KEY (id)', name),
           format('VACUUM tables.%s', name), change, vacuum, change, vacuum, change, vacuum])
FROM (VALUES ('sales', 'price = price + 50'),
             ('pgbench', 'abalance = abalance + (random() * 10000)::int - 5000'),
             ('text', $$views = views + 1, body = body || ' Edited.'$$),
             ('jsonb', $$document = document || jsonb_build_object('score', (random() * 100)::int)$$),
             ('series', 'temperature = temperature + 0.1')) t(name, assignment),
     format('UPDATE tables.%s_updated SET %s WHERE random() < 0.5', name, assignment) change,
     format('VACUUM tables.%s_updated', name) vacuum
\gexec
CHECKPOINT;
