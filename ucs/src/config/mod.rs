//! Typed settings, with UCX's names and value grammar.
//!
//! Each component declares its keys with [`config_table!`](crate::config_table), and reads
//! them from the [`Settings`] that files, the environment and the program have supplied.
#![forbid(unsafe_code)]

mod files;
mod names;
mod render;
mod settings;
mod table;
mod units;
mod value;

pub use render::{render_env, render_toml};
pub use settings::{Entry, Settings, Source};
pub use table::{FieldInfo, Reader, Table, TableInfo};
pub use units::{Bandwidth, Count, Size, Time};
pub use value::{AllowList, Auto, PortRange, Ternary, Threshold, Value};
