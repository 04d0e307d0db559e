//! The numbers that a driver's calls take and give. Settings may override each.

use ucs::config::Value;

macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident = $value:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct Constants {
            $($(#[$doc])* pub $name: u32,)*
        }

        impl Constants {
            /// CUDA's, which the other vendors follow unless their tables say otherwise.
            pub const CUDA: Self = Self { $($name: $value,)* };
            const NAMES: &[&str] = &[$(stringify!($name)),*];

            fn places(&mut self) -> impl Iterator<Item = &mut u32> {
                [$(&mut self.$name),*].into_iter()
            }
        }
    };
}

constants! {
    /// Attributes of a pointer. With 0, the driver is not asked.
    pointer_context = 1,
    pointer_memory_type = 2,
    pointer_buffer_id = 7,
    pointer_is_managed = 8,
    pointer_device = 9,
    /// Values of the memory type.
    type_host = 1,
    type_device = 2,
    /// The attribute of a device that can export DMA-BUF, or 0.
    device_has_dmabuf = 124,
    dmabuf_handle_type = 1,
    dmabuf_pcie_flag = 1,
    /// Pinned for every context, and mapped for kernels.
    pin_flags = 3,
    /// Not waiting for the program's default stream.
    stream_flags = 1,
    /// Without timing.
    event_flags = 2,
    /// With access between devices enabled as needed.
    ipc_open_flags = 1,
    /// What a query of unfinished work returns.
    not_ready = 600,
}

/// `name=number` pairs.
#[derive(Clone, Debug)]
pub struct Overrides(Vec<(usize, u32)>);

impl Overrides {
    pub fn applied_to(&self, mut constants: Constants) -> Constants {
        for &(index, number) in &self.0 {
            if let Some(place) = constants.places().nth(index) {
                *place = number;
            }
        }
        constants
    }
}

impl Value for Overrides {
    fn parse(text: &str) -> Option<Self> {
        let pair = |item: &String| {
            let (name, number) = item.split_once('=')?;
            let mut names = Constants::NAMES.iter();
            let index = names.position(|known| known.eq_ignore_ascii_case(name.trim()))?;
            Some((index, u32::parse(number)?))
        };
        let pairs = Vec::<String>::parse(text)?.iter().map(pair).collect();
        Option::map(pairs, Self)
    }

    fn grammar() -> String {
        format!("<name>=<number>,... of {}", Constants::NAMES.join(", "))
    }
}
