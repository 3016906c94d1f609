use std::collections::BTreeMap;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

impl Weighted for u8 {
    fn weight(&self) -> u64 {
        (*self).into()
    }
}

/// Checks the sizes and summaries of all nodes, and returns the depth.
fn depth(node: &Node<u16, u8>) -> usize {
    assert!(node.len() <= MAX);
    let Node::Branch(children) = node else { return 1 };
    for child in children {
        assert_eq!((child.first, child.weight), (*child.node.first_key(), child.node.weight()));
    }
    let depths: Vec<_> = children.iter().map(|child| depth(&child.node)).collect();
    assert!(depths.iter().all(|depth| *depth == depths[0]));
    depths[0] + 1
}

fn check(tree: &Tree<u16, u8>, model: &BTreeMap<u16, u8>, probe: u16) {
    depth(&tree.root);
    let from = |at| model.range(at..).map(|(key, value)| (*key, *value));
    assert!(tree.iter().copied().eq(from(0)));
    assert!(tree.iter_from(|key| *key < probe).copied().eq(from(probe)));
    assert!(tree.iter_from(|key| *key < probe).weighted().copied().eq(from(probe).filter(|(_, value)| *value > 0)));
    assert_eq!(tree.get(&probe), model.get(&probe));
    assert_eq!(tree.seek(|key| *key < probe).copied(), from(probe).next());
    assert_eq!(tree.weight_before(|key| *key < probe), model.range(..probe).map(|(_, value)| value.weight()).sum());
    let mut by_weight = model.iter().flat_map(|(key, value)| std::iter::repeat_n(key, (*value).into()));
    assert_eq!(tree.key_at_weight(probe.into()), by_weight.nth(probe.into()));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]
    /// Each step inserts or removes a run of keys, which is what makes whole nodes split, merge and vanish.
    #[test]
    fn a_tree_and_all_its_snapshots_behave_like_ordered_maps(
        steps in vec((0..400u16, 1..80u16, proptest::option::of(0..3u8), 0..500u16), 1..60),
    ) {
        let (mut tree, mut model) = (Tree::default(), BTreeMap::new());
        let mut snapshots = Vec::new();
        for (start, len, value, probe) in steps {
            for key in start..start + len {
                if let Some(value) = value {
                    tree.insert(key, value);
                    model.insert(key, value);
                } else {
                    tree.remove(&key);
                    model.remove(&key);
                }
            }
            snapshots.push((tree.clone(), model.clone(), probe));
        }
        for (tree, model, probe) in &snapshots {
            check(tree, model, *probe);
        }
    }
}

#[test]
fn appending_fills_the_nodes_and_draining_frees_them() {
    let full = u16::try_from(MAX.pow(3)).unwrap();
    let mut tree = Tree::default();
    (0..full).for_each(|key| tree.insert(key, 1));
    assert_eq!(depth(&tree.root), 3);
    (0..full).for_each(|key| tree.remove(&key));
    assert_eq!((depth(&tree.root), tree.weight()), (1, 0));
}
