//! Each transport: what it offers here, or why it does not.

use anyhow::{Result, bail};
use serde_json::{Value, json};
use ucp::raw::{Context, Transport};
use uct::{Evidence, MemoryType, MemoryTypes, Worker};

use crate::Section;

const MIB: f64 = (1 << 20) as f64;

pub fn list(context: &Context, only: Option<&str>) -> Result<Section> {
    let transports = match only {
        Some(name) => ferrux_tools::transports(context, name)?,
        None => context.transports().iter().collect(),
    };
    let (mut texts, mut entries, mut reasons) = (Vec::new(), Vec::new(), Vec::new());
    for &transport in &transports {
        let component = transport.component;
        let offer = offer(transport);
        let available = offer.is_ok();
        let mut fields = offer.unwrap_or_else(|reason| {
            reasons.push(format!("{} is unavailable: {reason}", component.name));
            vec![("Reason", json!(reason.to_string()))]
        });
        fields.push(("Aliases", json!(component.aliases)));
        fields.push(("Has run on", json!(component.evidence.to_string())));

        let state = if available { "" } else { " (unavailable)" };
        let Section { text, mut json } =
            Section::fields(&format!("Transport {}{state}", component.name), fields);
        json["name"] = component.name.into();
        json["available"] = available.into();
        json["proven_on_hardware"] = matches!(component.evidence, Evidence::Hardware(_)).into();
        texts.push(text);
        entries.push(json);
    }
    if only.is_some() && reasons.len() == transports.len() {
        bail!(reasons.join("\n"));
    }
    Ok(Section {
        text: texts.join("\n"),
        json: entries.into(),
    })
}

pub fn names(types: MemoryTypes) -> Value {
    types.iter().map(MemoryType::name).collect()
}

fn offer(transport: &Transport) -> ucs::Result<Vec<(&'static str, Value)>> {
    let domain = transport.domain.clone()?;
    let mut worker = Worker::new()?;
    let iface = worker.open(&domain)?;
    let attr = worker[iface].attr();
    let caps = attr.caps.iter_names().map(|(name, _)| name.to_lowercase());
    let whole = |number: f64| json!(number.round() as u64);
    let mut fields = vec![
        (
            "Devices",
            transport.domains().flat_map(|it| it.devices()).collect(),
        ),
        ("Reaches", json!(format!("{:?}", attr.scope).to_lowercase())),
        ("Capabilities", caps.collect()),
        ("Overhead ns", whole(attr.cost.overhead * 1e9)),
        ("Latency ns", whole(attr.cost.latency * 1e9)),
        ("MiB per second", whole(attr.cost.bandwidth / MIB)),
    ];
    if attr.caps.contains(uct::Caps::MESSAGES) {
        fields.push(("Longest whole message", json!(attr.max_whole)));
    }
    if attr.caps.contains(uct::Caps::ONE_SIDED) {
        fields.push(("Local memory", names(attr.local_memory)));
        fields.push(("Remote memory", names(attr.remote_memory)));
    }
    Ok(fields)
}
