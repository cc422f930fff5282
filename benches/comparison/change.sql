-- Changes one row in about :percent % of the blocks of `sales`, scattered uniformly: the worst
-- case for reflinks and for block-incremental backups.   psql -v percent=10 -f change.sql
UPDATE sales SET price = price + 50
WHERE ctid = ANY (ARRAY(
    SELECT format('(%s,%s)', block, 1 + (random() * 30)::int)::tid
    FROM generate_series(0, pg_relation_size('sales') / current_setting('block_size')::int - 1) block
    WHERE random() * 100 < :percent));
CHECKPOINT;
