//! An ordered map whose copies share their nodes, and which sums a weight over any prefix in O(log n).
//!
//! The sharing makes a snapshot cost one reference count, and the sums make `count` cheap. The persistent maps on
//! offer as libraries have the first but not the second.

use std::sync::Arc;
use std::{mem, slice};

/// The most entries in a node. Tests use a small number to reach deep trees.
const MAX: usize = if cfg!(test) { 8 } else { 32 };
/// A node that a removal leaves with fewer entries is merged with a neighbour.
const MIN: usize = MAX * 3 / 8;

pub(crate) trait Weighted: Clone {
    fn weight(&self) -> u64 {
        1
    }
}

impl Weighted for () {}

#[derive(Clone)]
pub(crate) struct Tree<K, V> {
    root: Arc<Node<K, V>>,
}

/// Only a root leaf can be empty.
#[derive(Clone)]
enum Node<K, V> {
    Leaf(Vec<(K, V)>),
    Branch(Vec<Child<K, V>>),
}

#[derive(Clone)]
struct Child<K, V> {
    first: K,
    weight: u64,
    node: Arc<Node<K, V>>,
}

impl<K, V> Default for Tree<K, V> {
    fn default() -> Self {
        Self { root: Arc::new(Node::Leaf(Vec::new())) }
    }
}

/// Searches take a predicate `before`, which must hold for all keys up to some point and for none after it.
impl<K: Ord + Clone, V: Weighted> Tree<K, V> {
    /// The first entry that is not `before`.
    pub fn seek(&self, before: impl Fn(&K) -> bool) -> Option<&(K, V)> {
        self.root.seek(&before)
    }

    pub fn first(&self) -> Option<&(K, V)> {
        self.seek(|_| false)
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.seek(|other| other < key).filter(|(found, _)| found == key).map(|(_, value)| value)
    }

    /// The entries that are not `before`, in order.
    pub fn iter_from(&self, before: impl Fn(&K) -> bool) -> Iter<'_, K, V> {
        let mut branches = Vec::new();
        let mut node = &*self.root;
        loop {
            match node {
                Node::Leaf(entries) => {
                    let leaf = entries[entries.partition_point(|(key, _)| before(key))..].iter();
                    return Iter { branches, leaf, min_weight: 0 };
                }
                Node::Branch(children) => {
                    let at = child_for(children, &before);
                    branches.push(children[at + 1..].iter());
                    node = &children[at].node;
                }
            }
        }
    }

    pub fn iter(&self) -> Iter<'_, K, V> {
        self.iter_from(|_| false)
    }

    pub fn weight(&self) -> u64 {
        self.root.weight()
    }

    /// The weight of the entries that are `before`.
    pub fn weight_before(&self, before: impl Fn(&K) -> bool) -> u64 {
        let mut sum = 0;
        let mut node = &*self.root;
        loop {
            match node {
                Node::Leaf(entries) => {
                    let entries = &entries[..entries.partition_point(|(key, _)| before(key))];
                    return sum + entries.iter().map(|(_, value)| value.weight()).sum::<u64>();
                }
                Node::Branch(children) => {
                    let at = child_for(children, &before);
                    sum += children[..at].iter().map(|child| child.weight).sum::<u64>();
                    node = &children[at].node;
                }
            }
        }
    }

    /// The key at which the running weight first exceeds `weight`.
    pub fn key_at_weight(&self, mut weight: u64) -> Option<&K> {
        let mut reached = |step: u64| weight.checked_sub(step).map(|rest| weight = rest).is_none();
        let mut node = &*self.root;
        loop {
            match node {
                Node::Leaf(entries) => return entries.iter().find(|(_, v)| reached(v.weight())).map(|(key, _)| key),
                Node::Branch(children) => node = &children.iter().find(|child| reached(child.weight))?.node,
            }
        }
    }

    pub fn insert(&mut self, key: K, value: V) {
        if let (_, Some(right)) = Arc::make_mut(&mut self.root).insert(key, value, true) {
            let children = vec![Child::new(Arc::clone(&self.root)), Child::new(Arc::new(right))];
            self.root = Arc::new(Node::Branch(children));
        }
    }

    pub fn remove(&mut self, key: &K) {
        Arc::make_mut(&mut self.root).remove(key);
        while let Node::Branch(children) = &*self.root {
            match &children[..] {
                [] => *self = Self::default(),
                [only] => self.root = Arc::clone(&only.node),
                _ => break,
            }
        }
    }
}

/// The last child that starts with a key that is `before`, or else the first.
fn child_for<K, V>(children: &[Child<K, V>], before: impl Fn(&K) -> bool) -> usize {
    children.partition_point(|child| before(&child.first)).saturating_sub(1)
}

/// Inserts without the spare capacity that a `Vec` would add, which would be a large part of the index.
fn insert_exact<T>(items: &mut Vec<T>, at: usize, item: T) {
    items.reserve_exact(1);
    items.insert(at, item);
}

fn split_exact<T>(items: &mut Vec<T>, at: usize) -> Vec<T> {
    let right = items.split_off(at);
    items.shrink_to_fit();
    right
}

impl<K: Ord + Clone, V: Weighted> Child<K, V> {
    fn new(node: Arc<Node<K, V>>) -> Self {
        Self { first: node.first_key().clone(), weight: node.weight(), node }
    }

    fn refresh(&mut self) {
        self.first = self.node.first_key().clone();
        self.weight = self.node.weight();
    }
}

impl<K: Ord + Clone, V: Weighted> Node<K, V> {
    fn len(&self) -> usize {
        match self {
            Self::Leaf(entries) => entries.len(),
            Self::Branch(children) => children.len(),
        }
    }

    fn first_key(&self) -> &K {
        match self {
            Self::Leaf(entries) => &entries[0].0,
            Self::Branch(children) => &children[0].first,
        }
    }

    fn weight(&self) -> u64 {
        match self {
            Self::Leaf(entries) => entries.iter().map(|(_, value)| value.weight()).sum(),
            Self::Branch(children) => children.iter().map(|child| child.weight).sum(),
        }
    }

    fn seek(&self, before: &impl Fn(&K) -> bool) -> Option<&(K, V)> {
        match self {
            Self::Leaf(entries) => entries.get(entries.partition_point(|(key, _)| before(key))),
            Self::Branch(children) => {
                children[child_for(children, before)..].iter().find_map(|child| child.node.seek(before))
            }
        }
    }

    /// Returns the weight of the entry that was replaced, and the new right sibling if the node had to split.
    fn insert(&mut self, key: K, value: V, rightmost: bool) -> (u64, Option<Self>) {
        let (at, replaced) = match self {
            Self::Leaf(entries) => match entries.binary_search_by(|(other, _)| other.cmp(&key)) {
                Ok(at) => return (mem::replace(&mut entries[at].1, value).weight(), None),
                Err(at) => {
                    insert_exact(entries, at, (key, value));
                    (at, 0)
                }
            },
            Self::Branch(children) => {
                let at = child_for(children, |first| *first <= key);
                let rightmost = rightmost && at + 1 == children.len();
                let (child, added) = (&mut children[at], value.weight());
                if at == 0 && key < child.first {
                    child.first = key.clone();
                }
                let (replaced, right) = Arc::make_mut(&mut child.node).insert(key, value, rightmost);
                child.weight = child.weight + added - replaced;
                let Some(right) = right.map(Arc::new).map(Child::new) else { return (replaced, None) };
                child.weight -= right.weight;
                insert_exact(children, at + 1, right);
                (at + 1, replaced)
            }
        };
        // Appending leaves full nodes behind, not half-empty ones: the history only ever grows at its end.
        (replaced, (self.len() > MAX).then(|| self.split(if rightmost && at == MAX { MAX } else { MAX / 2 })))
    }

    fn split(&mut self, at: usize) -> Self {
        match self {
            Self::Leaf(entries) => Self::Leaf(split_exact(entries, at)),
            Self::Branch(children) => Self::Branch(split_exact(children, at)),
        }
    }

    fn remove(&mut self, key: &K) {
        match self {
            Self::Leaf(entries) => {
                if let Ok(at) = entries.binary_search_by(|(other, _)| other.cmp(key)) {
                    entries.remove(at);
                }
            }
            Self::Branch(children) => {
                let at = child_for(children, |first| first <= key);
                Arc::make_mut(&mut children[at].node).remove(key);
                match children[at].node.len() {
                    0 => drop(children.remove(at)),
                    len if len < MIN && children.len() > 1 => Self::merge(children, at.saturating_sub(1)),
                    _ => children[at].refresh(),
                }
            }
        }
    }

    /// Joins the children at `at` and after it, and halves the result if it is too large.
    fn merge(children: &mut Vec<Child<K, V>>, at: usize) {
        let right = Arc::unwrap_or_clone(children.remove(at + 1).node);
        let left = Arc::make_mut(&mut children[at].node);
        match (&mut *left, right) {
            (Self::Leaf(left), Self::Leaf(right)) => left.extend(right),
            (Self::Branch(left), Self::Branch(right)) => left.extend(right),
            _ => unreachable!("all leaves have the same depth"),
        }
        if left.len() > MAX {
            let right = left.split(left.len() / 2);
            children.insert(at + 1, Child::new(Arc::new(right)));
        }
        children[at].refresh();
    }
}

pub(crate) struct Iter<'a, K, V> {
    branches: Vec<slice::Iter<'a, Child<K, V>>>,
    leaf: slice::Iter<'a, (K, V)>,
    min_weight: u64,
}

impl<K, V> Iter<'_, K, V> {
    /// Passes over entries without weight, whole subtrees at a time.
    pub fn weighted(self) -> Self {
        Self { min_weight: 1, ..self }
    }
}

impl<'a, K, V: Weighted> Iterator for Iter<'a, K, V> {
    type Item = &'a (K, V);

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(entry) = self.leaf.find(|(_, value)| value.weight() >= self.min_weight) {
                return Some(entry);
            }
            match self.branches.last_mut()?.find(|child| child.weight >= self.min_weight).map(|child| &*child.node) {
                Some(Node::Leaf(entries)) => self.leaf = entries.iter(),
                Some(Node::Branch(children)) => self.branches.push(children.iter()),
                None => drop(self.branches.pop()),
            }
        }
    }
}

#[cfg(test)]
#[path = "tree_tests.rs"]
mod tests;
