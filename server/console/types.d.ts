// The types that the console's modules share. Most are the parts of the API's responses that the console reads, which
// /openapi.json describes in full.

type Child = Node | string | null | undefined | false | Child[];
type Attributes = Record<string, string | number | boolean | null | undefined | ((event: Event) => void)>;

/** What a page is given when it is opened. It is valid until the user navigates away. */
interface PageContext {
  params: URLSearchParams;
  /** Fires when the user leaves. */
  signal: AbortSignal;
}

interface Column<Row> {
  title: string;
  cell: (row: Row) => Child;
  /** Returns the value to sort by. Without it the column cannot be sorted. */
  value?: (row: Row) => string | number | null;
  /** The cells' CSS classes: `number` aligns them right, and `minor` hides them on a narrow screen. */
  style?: string;
  /** The tooltip of the column's header. */
  hint?: string;
}

interface Overview {
  version: string;
  store: string;
  is_directory: boolean;
  topics: number;
  partitions: number;
  groups: number;
  deleted_topics: number;
  stored_bytes: number;
  fresh_bytes: number;
  nodes: NodeReport[];
  throughput: ThroughputSample[];
  cache_hit_rate: number | null;
  bill: Bill;
}

interface Bill {
  storage_so_far: number;
  requests_so_far: number;
  requests_since_ms: number;
  write_requests: number;
  read_requests: number;
  storage_per_month: number;
  storage_listed_ms: number | null;
  requests_per_month: number;
  pace_seconds: number;
  nodes_left_out: number;
}

interface NodeReport {
  id: string;
  is_writer: boolean;
  is_reader: boolean;
  is_compactor: boolean;
  is_sequencer: boolean;
  is_reachable: boolean;
  is_in_bill: boolean;
  kafka_address: string | null;
  http_address: string | null;
}

interface ThroughputSample {
  time_ms: number;
  produced_bytes: number;
  produced_records: number;
  fetched_bytes: number;
}

interface TopicUsage {
  name: string;
  id: string;
  partitions: number;
  records: number;
  retained_bytes: number;
  stored_bytes: number;
  stored_ratio: number | null;
  repacked_bytes: number;
  unrepacked_bytes: number;
  skew: number | null;
  tiers: Tier[];
  dollars_per_month: number;
  retention_ms?: number | null;
  retention_bytes?: number | null;
  compacts?: boolean;
  storage_class?: { name: string; costs_more_than_standard: boolean };
  deleted_at: number | null;
}

interface Tier {
  sealed: boolean;
  storage_class: string;
  stored_bytes: number;
  dollars_per_month: number;
}

interface Topic {
  name: string;
  id: string;
  config: Record<string, string>;
  not_in_force: Record<string, string>;
  partitions: Partition[];
}

interface Partition {
  partition: number;
  start_offset: number;
  end_offset: number;
  records: number;
  stored_bytes: number;
}

interface Setting {
  name: string;
  default: string;
  new_topic_default: string;
  meaning: string;
}

/** What the user may do at this node, and to the topic or group that the request named. */
interface UserPermissions {
  node_is_writer: boolean;
  may_create_topics: boolean;
  topic_operations: string[];
  group_operations: string[];
}

interface Preview {
  needs_confirmation: boolean;
  records: number;
  superseded_records: number;
  keyless_records: number;
  expired_tombstones: number;
  unblocked_records: number;
  uncounted_records: number;
  newest_timestamp: number | null;
  held_bytes: number;
  partitions: { topic: string }[];
  groups: Record<string, GroupImpact>;
  tables: Record<string, TableImpact>;
  has_hidden_groups: boolean;
  has_hidden_topics: boolean;
  stricter_settings: { name: string }[];
}

interface GroupImpact {
  lost_records: number;
  soon_lost_records: number;
  compacted_records: number;
  uncounted_records: number;
  held_records: number;
  skipped_records: number;
  newest_skipped_timestamp: number | null;
}

interface TableImpact {
  missed_records: number;
  held_records: number;
  pending_records: number;
}

/** The key and value of a record or header. Each comes as text, or as Base64 if it is not UTF-8. */
interface KeyValue {
  key?: string | null;
  key_base64?: string;
  value?: string | null;
  value_base64?: string;
}

interface StoredRecord extends KeyValue {
  topic: string;
  partition: number;
  offset: number;
  timestamp: number;
  headers: KeyValue[];
  key_decoded?: Decoded;
  value_decoded?: Decoded;
}

/** A key or value that names a schema. It has either its JSON form, or the reason why it was not decoded. */
interface Decoded {
  json?: string;
  schema_id?: number | null;
  schema_name?: string;
  error?: string;
}

interface SearchResult {
  records: StoredRecord[];
  cursor: string | null;
  searched: number;
  unsearched: number;
}

/** The figures that are reported both for a whole group and for each of its partitions. */
interface LagFigures {
  lag: number | null;
  lag_seconds: number | null;
  lag_gone: number;
  uncounted: number;
  margin_seconds: number | null;
  held_by_tables: string[];
  lost: number;
  commit_rate: number;
}

interface Group extends LagFigures {
  group: string;
  state: string;
  type: string;
  assignor: string | null;
  members: number;
  idle_members: number;
  partitions_past_end: number;
  hidden_topics: number;
  is_all_hidden: boolean;
  hold_seconds: number | null;
  partitions: PartitionLag[];
  member_details: Member[];
}

interface PartitionLag extends LagFigures {
  topic: string;
  partition: number;
  committed: number | null;
  start_offset: number;
  end_offset: number;
  unread_from: number | null;
  margin: number | null;
  member: string | null;
}

interface Member {
  id: string;
  instance_id: string | null;
  client_id: string;
  host: string;
  partitions: number;
  assignment: Record<string, number[]>;
  lag: number;
  lag_seconds: number | null;
  commit_rate: number;
  committed_at: number | null;
}

interface ResetPlan {
  partitions: PartitionReset[];
  repeated: number;
  preview: Preview;
}

interface PartitionReset {
  partition: number;
  committed: number | null;
  offset: number | null;
  end_offset: number;
  lost: number;
  is_no_longer_kept: boolean;
}

/** One version of a subject, as the schema registry's API gives it. */
interface SubjectVersion {
  subject: string;
  version: number;
  id: number;
  /** It is left out for Avro. */
  schemaType?: string;
  schema: string;
  references?: { name: string; subject: string; version: number }[];
  /** It is true if the version has been soft-deleted. */
  deleted?: boolean;
}

/** A line of either of two texts that are compared. */
interface DiffLine {
  change: "kept" | "removed" | "added";
  text: string;
}

/** An Iceberg table, as the list of tables gives it. */
interface TableSummary {
  name: string;
  topic: string;
  topic_deleted: boolean;
  location: string;
  upsert: boolean;
  order_by: string | null;
  partition_by: string;
  every_ms: number;
  retention_ms: number | null;
  /** It is 0 before the first commit. */
  version: number;
  committed_at: number | null;
  rows: number;
  data_files: number;
  delete_files: number;
  bytes: number;
  lag: number;
  lag_seconds: number;
  raw_records: number;
  missed_offsets: number;
  problem: string | null;
}

interface TableDescription extends TableSummary {
  columns: TableColumn[];
  warnings: string[];
  queries: Record<"catalog" | "path", { engine: string; code: string }[]>;
}

interface TableColumn {
  name: string;
  type: string;
}
