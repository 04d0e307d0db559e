//! A context, a worker, an endpoint and a region, made as a program would make them.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use clap::ValueEnum;
use serde_json::{Value, json};
use ucp::raw::{Access, Context, EndpointId, Engine, Operation};
use ucs::config::{Size, Value as _};
use uct::MemoryType;

use crate::{Section, devices};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Placement {
    /// The worker itself
    #[value(name = "self")]
    Itself,
    /// Another worker on this host
    Intra,
    /// A worker that only the network reaches
    Inter,
}

pub fn context(context: &Context) -> Section {
    let open = context.transports().iter().filter(|it| it.domain.is_ok());
    let fields = vec![
        ("Transports", open.map(|it| it.component.name).collect()),
        ("Memory types", devices::names(context.memory_types())),
    ];
    Section::fields("Context", fields)
}

pub fn worker(context: &Arc<Context>) -> Result<Section> {
    let engine = Engine::new(context)?;
    let fields = vec![
        (
            "Interfaces",
            engine.interfaces().iter().map(|it| it.0).collect(),
        ),
        ("Address bytes", json!(engine.address(false).len())),
        ("Network address bytes", json!(engine.address(true).len())),
    ];
    Ok(Section::fields("Worker", fields))
}

pub fn endpoint(context: &Arc<Context>, placement: Placement) -> Result<Section> {
    let (mut engine, other) = (Engine::new(context)?, Engine::new(context)?);
    let (peer, address) = match placement {
        Placement::Itself => ("self", engine.address(false)),
        Placement::Intra => ("intra", other.address(false)),
        Placement::Inter => ("inter", other.address(true)),
    };
    let endpoint = engine
        .connect(&address)
        .with_context(|| format!("-P {peer}"))?;
    let lanes = engine.info(endpoint)?.lanes;
    let lanes = lanes
        .iter()
        .map(|(transport, device)| format!("{transport}/{device}"));
    let fields = vec![("Peer", json!(peer)), ("Lanes", lanes.collect())];
    let mut section = Section::fields("Endpoint", fields);

    let explanation = engine.explain(endpoint);
    section.text += &format!("\n{}\n", explanation.trim_end());
    section.json["explanation"] = explanation.into();
    section.json["protocols"] = protocols(&engine, endpoint).into();
    Ok(section)
}

/// For each operation and memory type, the ranges of sizes that share a protocol.
fn protocols(engine: &Engine, endpoint: EndpointId) -> Vec<Value> {
    use Operation::*;
    let mut ranges = Vec::new();
    for memory in engine.context().memory_types().iter() {
        for operation in [Tag, Active, Stream, Put, Get] {
            let route = |len| {
                let choice = engine.choice(endpoint, operation, memory, len).ok()?;
                Some((choice.protocol, choice.transport))
            };
            let mut next = Some(0_usize);
            while let Some(first) = next {
                let found = route(first);
                next = first_change(first, |len| route(len) != found);
                ranges.extend(found.map(|(protocol, transport)| {
                    json!({
                        "operation": format!("{operation:?}").to_lowercase(),
                        "memory": memory.name(),
                        "first_size": first,
                        "last_size": next.map(|next| next - 1),
                        "protocol": protocol,
                        "transport": transport,
                    })
                }));
            }
        }
    }
    ranges
}

/// The least size above `same` that `differs`: found by doubling, then by halving.
fn first_change(mut same: usize, differs: impl Fn(usize) -> bool) -> Option<usize> {
    let mut other = same + 1;
    while !differs(other) {
        (same, other) = (other, other.checked_mul(2)?);
    }
    while other - same > 1 {
        let middle = same.midpoint(other);
        *if differs(middle) {
            &mut other
        } else {
            &mut same
        } = middle;
    }
    Some(other)
}

/// Parses `size[,type]`.
pub fn allocation(text: &str) -> Result<(usize, MemoryType), String> {
    let (size, memory) = text.split_once(',').unwrap_or((text, "host"));
    let size = Size::parse(size).ok_or("expected a size, such as 4k or 1M,cuda")?;
    Ok((size.0, ferrux_tools::memory_type(memory)?))
}

pub fn memory(context: &Arc<Context>, len: usize, memory: MemoryType) -> Result<Section> {
    let region = context.allocate(len, memory, Access::all());
    let region = region.with_context(|| format!("cannot get {len} bytes of {memory} memory"))?;
    let fields = vec![
        ("Type", json!(region.memory().name())),
        ("Bytes", json!(region.range().len)),
        ("Key bytes", json!(region.pack_key().len())),
    ];
    Ok(Section::fields("Memory", fields))
}
