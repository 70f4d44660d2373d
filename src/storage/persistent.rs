//! Maps whose clones share their nodes, so that neither a clone nor a change after it costs more for a large one.

use foldhash::fast::RandomState;

pub use rpds::RedBlackTreeMapSync as OrderedMap;

pub type HashMap<K, V> = rpds::HashTrieMapSync<K, V, RandomState>;
