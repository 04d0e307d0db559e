//! The `print_info` calls. Each names Ferrux, and every line starts with `#`.

use ucp::raw::{Access, MemoryType};
use ucs::config::{Size, Value};

use crate::context::{Context, VERSION};
use crate::edge::{Stream, Text, guard};
use crate::endpoint::Endpoint;
use crate::memory::memory_named;
use crate::worker::Worker;

fn report(stream: Stream, subject: &str, body: &str) {
    let text = format!(
        "\nUCP {subject}, answered by Ferrux {VERSION}\n\n{}\n\n",
        body.trim_end()
    );
    let lines = (text.lines()).map(|line| format!("# {line}").trim_end().to_owned() + "\n");
    stream.print(&lines.collect::<String>());
}

/// Open MPI picks its messaging layer by scanning the `resource` lines, so they have UCX's form.
#[unsafe(no_mangle)]
extern "C" fn ucp_context_print_info(context: &Context, stream: Stream) {
    guard(|| {
        let (mut resources, mut absent, mut count) = (String::new(), String::new(), 0);
        for (index, transport) in context.raw.transports().iter().enumerate() {
            let name = transport.component.name;
            match &transport.domain {
                Ok(domain) => {
                    for device in domain.devices() {
                        resources += &format!(
                            "     resource {count:<2} :  md {index:<2} dev {count:<2} \
                             flags -- {name}/{device}\n"
                        );
                        count += 1;
                    }
                }
                Err(reason) => absent += &format!("       unused    :  {name} ({reason})\n"),
            }
        }
        report(
            stream,
            &format!("context '{}'", context.name),
            &(resources + &absent),
        );
    });
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_print_info(worker: &Worker, stream: Stream) {
    guard(|| {
        let body = worker.with(|engine| {
            let names: Vec<_> = engine.interfaces().iter().map(|iface| iface.0).collect();
            let mut body = format!("{:>24}: {} bytes\n", "address", engine.address(false).len());
            body += &format!("{:>24}: {}\n", "transports", names.join(", "));
            (engine.counters()).visit(&mut |name, value| body += &format!("{name:>24}: {value}\n"));
            body
        });
        report(stream, &format!("worker '{}'", worker.name), &body);
    });
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_print_info(ep: &Endpoint, stream: Stream) {
    guard(|| {
        report(
            stream,
            "endpoint",
            &ep.worker().with(|engine| engine.explain(ep.id)),
        )
    });
}

/// Tries the allocation that `SIZE[,TYPE]` describes.
fn try_allocation(context: &Context, wish: &str) -> Result<String, String> {
    let (size, memory) = wish
        .split_once(',')
        .unwrap_or((wish, MemoryType::Host.name()));
    let Size(len) = Size::parse(size).ok_or_else(|| format!("{size:?} is not a size"))?;
    let memory =
        memory_named(memory.trim()).ok_or_else(|| format!("{memory:?} is not a memory type"))?;
    let region =
        (context.raw.allocate(len, memory, Access::all())).map_err(|error| error.to_string())?;
    Ok(format!(
        "allocated {len} bytes of {memory} memory at address {:#x}\nrkey size: {}",
        region.range().address,
        region.pack_key().len()
    ))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_print_info(wish: Text, context: &Context, stream: Stream) {
    guard(|| {
        let (Ok(body) | Err(body)) = try_allocation(context, &wish.string().unwrap_or_default());
        report(stream, "memory allocation", &body);
    });
}
