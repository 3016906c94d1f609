//! Reads a file into objects, in the order in which they are applied.

use coracle_api::text;
use coracle_config::yaml::{self, Fault};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// On any object, with the value `once`, it has the whole file deployed only once.
const MODE: &str = "coracle.io/deploy";
/// Others depend on these, in this order.
#[rustfmt::skip]
const FIRST: [&str; 10] = [
    "CustomResourceDefinition", "Namespace", "PriorityClass", "ServiceAccount", "ClusterRole", "Role", "ClusterRoleBinding",
    "RoleBinding", "Secret", "ConfigMap",
];

/// An entry of an Addon's `status.objects`, which is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Reference {
    pub api_version: String,
    pub kind: String,
    /// It is `default` if the file names none, also for a kind that has no namespace.
    pub namespace: String,
    pub name: String,
}

impl Reference {
    pub fn group(&self) -> &str {
        self.api_version.split_once('/').map_or("", |(group, _)| group)
    }

    pub fn rank(&self) -> usize {
        // A webhook would hold up what follows until its own pod runs.
        let last = FIRST.len() + usize::from(self.kind.ends_with("WebhookConfiguration"));
        FIRST.iter().position(|kind| *kind == self.kind).unwrap_or(last)
    }
}

pub struct Item {
    pub line: usize,
    pub reference: Reference,
    pub object: Value,
}

impl Item {
    pub fn asks_for_once(&self) -> bool {
        self.object["metadata"]["annotations"][MODE] == "once"
    }
}

fn collect(mut object: Value, line: usize, all: &mut Vec<Item>) -> Result<(), Fault> {
    if text(&object["kind"]).ends_with("List") && object["items"].is_array() {
        let Value::Array(items) = object["items"].take() else { return Ok(()) };
        return items.into_iter().try_for_each(|item| collect(item, line, all));
    }
    let field = |path: &str, name: &str| {
        let found = object.pointer(path).and_then(Value::as_str).filter(|text| !text.is_empty());
        found.map(str::to_owned).ok_or_else(|| Fault {
            line,
            message: format!("this object has no {name} as text; add it, or finish the file"),
        })
    };
    let reference = Reference {
        api_version: field("/apiVersion", "apiVersion")?,
        kind: field("/kind", "kind")?,
        name: field("/metadata/name", "metadata.name")?,
        namespace: field("/metadata/namespace", "").unwrap_or_else(|_| "default".to_owned()),
    };
    let (mode, fault) =
        (&object["metadata"]["annotations"][MODE], |message: &str| Err(Fault { line, message: message.to_owned() }));
    if !mode.is_null() && mode != "once" && mode != "always" {
        return fault("coracle.io/deploy is neither once nor always; correct it");
    }
    // These become a part of a URL.
    if [&reference.name, &reference.namespace]
        .iter()
        .any(|word| word.contains(['/', '%', '?', '#']) || word.starts_with(".."))
    {
        return fault("this object's name or namespace has a character that none may have; rename it");
    }
    all.push(Item { line, reference, object });
    Ok(())
}

pub fn parse(bytes: &[u8]) -> Result<Vec<Item>, Fault> {
    let fault = |message: &str| Fault { line: 1, message: message.to_owned() };
    let text = yaml::decode(bytes).ok_or_else(|| fault("the file is not UTF-8; save it as that"))?;
    let (mut all, mut has_document) = (Vec::new(), false);
    for (before, document) in yaml::documents(&text) {
        let object: Option<Value> =
            yaml::parse(document).map_err(|fault| Fault { line: before + fault.line, ..fault })?;
        let is_filler = |line: &&str| line.trim().is_empty() || line.trim().starts_with('#') || line.starts_with("---");
        let line = before + 1 + document.lines().take_while(is_filler).count();
        has_document |= object.is_some();
        object.into_iter().try_for_each(|object| collect(object, line, &mut all))?;
    }
    if !has_document {
        let remedy = "to delete all its objects, write {kind: List, items: []}";
        return Err(fault(&format!("the file holds nothing, as if its writing had failed; {remedy}")));
    }
    all.sort_by_key(|item| item.reference.rank());
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn object(kind: &str) -> String {
        format!("{{apiVersion: v1, kind: {kind}, metadata: {{name: a}}}}")
    }

    #[test]
    fn definitions_and_roles_come_first() {
        let [pod, hook, role, definition] =
            ["Pod", "MutatingWebhookConfiguration", "Role", "CustomResourceDefinition"].map(object);
        let text = format!("# a\n{hook}\n---\n---\n{pod}\n---\nkind: List\nitems: [{role}, {definition}]\n");
        let items = parse(text.as_bytes()).unwrap();
        let shown = Vec::from_iter(items.iter().map(|item| format!("{:.4} {}", item.reference.kind, item.line)));
        assert_eq!(shown, ["Cust 7", "Role 7", "Pod 5", "Muta 2"]);
    }

    #[test]
    fn a_file_that_stops_short_is_broken_at_its_line() {
        let line = |rest: &str| parse(format!("{}\n---\n{rest}", object("Pod")).as_bytes()).err().unwrap().line;
        assert_eq!(["apiVersion: v1\nkind: Po", "a: b\nc: [d", "apiVers", "a:\n\tc: d"].map(line), [3, 4, 3, 4]);
        assert!([" \n", "# Copyr", "---\n"].iter().all(|text| parse(text.as_bytes()).is_err()));
        assert!(parse(b"{kind: List, items: []}").unwrap().is_empty());
    }
}
