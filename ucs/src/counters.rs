//! Named event counts that cost one plain increment each.

/// A set of counters that can be listed by name.
pub trait Counters {
    /// Calls `visitor` with each counter's name and value, in declaration order.
    fn visit(&self, visitor: &mut dyn FnMut(&'static str, u64));
}

/// Declares a struct of public `u64` fields that implements [`Counters`].
///
/// ```
/// ucs::counters! {
///     /// What a queue has seen.
///     pub struct QueueCounters {
///         /// Messages that were queued.
///         pushed,
///     }
/// }
///
/// let mut counters = QueueCounters::default();
/// counters.pushed += 1;
/// ucs::Counters::visit(&counters, &mut |name, n| assert_eq!((name, n), ("pushed", 1)));
/// ```
#[macro_export]
macro_rules! counters {
    (
        $(#[$attribute:meta])*
        $vis:vis struct $name:ident {
            $($(#[$field_attribute:meta])* $field:ident),* $(,)?
        }
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, Default)]
        $vis struct $name {
            $($(#[$field_attribute])* pub $field: u64,)*
        }

        impl $crate::Counters for $name {
            fn visit(&self, visitor: &mut dyn FnMut(&'static str, u64)) {
                $(visitor(stringify!($field), self.$field);)*
            }
        }
    };
}
