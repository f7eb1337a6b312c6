//! The paths of a rule's `cost_field`, as a tree of names.

use memchr::memmem::Finder;
use smallvec::{SmallVec, smallvec};

/// Anthropic's first event has the usage under `message`, and OpenAI's Responses have it under `response`.
const WRAPPERS: [&str; 2] = ["message", "response"];

/// A value for each field, in the order of the rule's list.
pub type Numbers = SmallVec<[Option<f64>; 2]>;

pub struct FieldTree {
    /// The root comes first.
    nodes: Vec<Node>,
    /// For each field, what finds the last name of its path.
    last_names: Vec<Finder<'static>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct NodeId(usize);

#[derive(Default)]
struct Node {
    parent: NodeId,
    children: Vec<(String, NodeId)>,
    /// The index of the field whose path ends here.
    field: Option<usize>,
}

impl FieldTree {
    pub const ROOT: NodeId = NodeId(0);

    pub fn new(paths: &[String]) -> Self {
        let last_name = |path: &String| Finder::new(path.rsplit('.').next().unwrap_or(path)).into_owned();
        let mut tree = Self { nodes: vec![Node::default()], last_names: paths.iter().map(last_name).collect() };
        for wrapper in [None].into_iter().chain(WRAPPERS.map(Some)) {
            for (field, path) in paths.iter().enumerate() {
                let names = wrapper.into_iter().chain(path.split('.'));
                let end = names.fold(Self::ROOT, |parent, name| tree.add_child(parent, name));
                tree.nodes[end.0].field.get_or_insert(field);
            }
        }
        tree
    }

    fn add_child(&mut self, parent: NodeId, name: &str) -> NodeId {
        self.child(parent, name.as_bytes()).unwrap_or_else(|| {
            let child = NodeId(self.nodes.len());
            self.nodes.push(Node { parent, ..Node::default() });
            self.nodes[parent.0].children.push((name.into(), child));
            child
        })
    }

    pub fn child(&self, parent: NodeId, name: &[u8]) -> Option<NodeId> {
        self.nodes[parent.0].children.iter().find(|(known, _)| known.as_bytes() == name).map(|&(_, child)| child)
    }

    pub fn parent(&self, node: NodeId) -> NodeId {
        self.nodes[node.0].parent
    }

    pub fn field(&self, node: NodeId) -> Option<usize> {
        self.nodes[node.0].field
    }

    pub fn no_numbers(&self) -> Numbers {
        smallvec![None; self.last_names.len()]
    }

    /// False if the text surely has none of the fields. That is far quicker to tell than to parse it.
    pub fn may_be_in(&self, text: &[u8]) -> bool {
        self.last_names.iter().any(|name| name.find(text).is_some())
    }
}
