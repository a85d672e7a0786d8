CREATE TABLE spannerstore_objects (
  key BYTES(MAX) NOT NULL,
  value BYTES(MAX) NOT NULL,
  commit_time TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp = true),
  position INT64 NOT NULL,
  ttl_seconds INT64,
  expiry_shard INT64,
  expiry_hint INT64,
  manifest BYTES(MAX)
) PRIMARY KEY (key);

CREATE NULL_FILTERED INDEX spannerstore_expiry
  ON spannerstore_objects (expiry_shard, expiry_hint)
  STORING (commit_time, position, ttl_seconds);

CREATE CHANGE STREAM spannerstore_changes FOR spannerstore_objects
  OPTIONS (value_capture_type = 'NEW_ROW_AND_OLD_VALUES', retention_period = '1d');

CREATE TABLE spannerstore_schema_v1 (
  unused BOOL
) PRIMARY KEY (unused);
