// The parts of the API's answers that the console reads. /openapi.json describes them.

type Child = Node | string | null | undefined | false | Child[];
type Attributes = Record<string, string | number | boolean | null | undefined | ((event: Event) => void)>;

/** One stay on a page. */
interface Visit {
  params: URLSearchParams;
  /** Fires when the user leaves. */
  signal: AbortSignal;
}

interface Column<Row> {
  title: string;
  cell: (row: Row) => Child;
  /** What it is sorted by, if it can be. */
  value?: (row: Row) => string | number | null;
  /** `number` aligns it right, and `minor` hides it on a narrow screen. */
  style?: string;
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
  throughput: Rates[];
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

interface Rates {
  time_ms: number;
  produced_bytes: number;
  produced_records: number;
  fetched_bytes: number;
}

interface Usage {
  name: string;
  id: string;
  partitions: number;
  records: number;
  retained_bytes: number;
  stored_bytes: number;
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

interface Caller {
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

interface Pair {
  key?: string | null;
  key_base64?: string;
  value?: string | null;
  value_base64?: string;
}

interface StoredRecord extends Pair {
  topic: string;
  partition: number;
  offset: number;
  timestamp: number;
  headers: Pair[];
}

interface Found {
  records: StoredRecord[];
  cursor: string | null;
  searched: number;
  unsearched: number;
}

/** What a group and each of its partitions both have. */
interface Standing {
  lag: number | null;
  lag_seconds: number | null;
  lag_gone: number;
  uncounted: number;
  margin_seconds: number | null;
  lost: number;
  commit_rate: number;
}

interface Group extends Standing {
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
  partitions: Lag[];
  member_details: Member[];
}

interface Lag extends Standing {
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
