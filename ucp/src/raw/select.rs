//! Protocol selection: a pure function from the lanes' costs to tables by size.
//!
//! Each protocol states its time as `fixed + per_byte × size`. The lower envelope of those lines
//! is the table.

use ucs::rcache;
use uct::{Attr, Caps, Cost, MemoryType, Scope};

use super::config::{ProtocolConfig, Scheme};
use super::rails::MIN_MESSAGE_STRIPE;
use super::stage::Stage;

/// Bytes a second of a copy within one core's reach.
const COPY_BANDWIDTH: f64 = 20e9;
/// The same for a copy to or from a card's buffers, which are seldom in the cache.
const BOUNCE_BANDWIDTH: f64 = 12e9;
/// The share of eager messages that arrive before their receive, and are copied once more.
const UNEXPECTED_SHARE: f64 = 0.2;
/// Seconds of bookkeeping in a request that outlives its call, and in a rendezvous.
const REQUEST_OVERHEAD: f64 = 30e-9;
const RENDEZVOUS_OVERHEAD: f64 = 300e-9;
/// How much faster two cores copy than one.
const SHARING_GAIN: f64 = 1.8;
/// Most of a shorter payload leaves within the call if it is eager.
pub(super) const LEAST_STREAMED: usize = 256 << 10;
/// Beyond this, one copy is as fast as messages even for data that has just been written.
const LONGEST_AWAITED: usize = 64 << 10;

const TYPES: usize = MemoryType::ALL.len();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    /// One message, straight from the call.
    Short,
    /// Sent without waiting for the receive, in as many pieces as it takes.
    Eager,
    /// Offered, then sent as messages.
    Streamed,
    /// Offered, then copied once by one end over this one-sided lane.
    Copied(usize),
    /// Offered, then copied by both ends at once over this one-sided lane.
    Shared(usize),
    /// Offered, then read by the receiver's network cards.
    Lent,
    /// Offered, then sent as messages on several rails.
    Striped,
    /// A put or get by network cards.
    Card,
    /// A put or get that the target's worker carries out.
    Emulated,
    /// A put or get over this one-sided lane.
    Direct(usize),
}

impl Protocol {
    pub fn name(self) -> &'static str {
        match self {
            Self::Short => "eager short",
            Self::Eager => "eager",
            Self::Streamed => "rendezvous stream",
            Self::Copied(_) => "rendezvous copy",
            Self::Shared(_) => "rendezvous shared copy",
            Self::Lent => "rendezvous zero-copy",
            Self::Striped => "rendezvous striped",
            Self::Card => "zero-copy",
            Self::Emulated => "emulated",
            Self::Direct(_) => "direct",
        }
    }

    pub fn uses_rails(self) -> bool {
        matches!(self, Self::Lent | Self::Striped | Self::Card)
    }

    pub fn lane(self) -> Option<usize> {
        match self {
            Self::Copied(lane) | Self::Shared(lane) | Self::Direct(lane) => Some(lane),
            _ => None,
        }
    }
}

/// A protocol's cost over the sizes `first..=last`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Line {
    pub protocol: Protocol,
    pub first: usize,
    pub last: usize,
    fixed: f64,
    per_byte: f64,
}

impl Line {
    fn new(protocol: Protocol, fixed: f64, per_byte: f64) -> Self {
        Self {
            protocol,
            first: 0,
            last: usize::MAX,
            fixed,
            per_byte,
        }
    }

    pub fn seconds(&self, size: usize) -> f64 {
        self.fixed + self.per_byte * size as f64
    }
}

/// The cheapest line at every size, in order of size.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Table(pub Vec<Line>);

impl Table {
    /// The lines must together cover every size. Between equals, the earlier wins.
    fn envelope(lines: &[Line]) -> Self {
        let mut rows: Vec<Line> = Vec::new();
        let mut size = Some(0);
        while let Some(first) = size {
            let open = lines
                .iter()
                .filter(|line| (line.first..=line.last).contains(&first));
            let best = open.min_by(|a, b| a.seconds(first).total_cmp(&b.seconds(first)));
            let best = *best.expect("some protocol takes every size");
            let takeovers = lines.iter().filter_map(|line| match line.first > first {
                true => Some(line.first - 1),
                false => (line.per_byte < best.per_byte && line.last > first).then(|| {
                    ((line.fixed - best.fixed) / (best.per_byte - line.per_byte)) as usize
                }),
            });
            let last = takeovers.fold(best.last, usize::min).max(first);
            match rows.last_mut() {
                Some(row) if row.protocol == best.protocol => row.last = last,
                _ => rows.push(Line {
                    first,
                    last,
                    ..best
                }),
            }
            size = last.checked_add(1);
        }
        Self(rows)
    }

    #[inline]
    pub fn at(&self, size: usize) -> &Line {
        &self.0[self.0.iter().take_while(|row| row.last < size).count()]
    }
}

/// An endpoint's best rails, taken together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Railway {
    /// The best one's, with the bandwidth of all.
    pub attr: Attr,
    /// What it costs to have a buffer registered, if they are cards.
    pub registration: Option<rcache::Cost>,
}

/// Everything that selection depends on, besides the settings. Equal inputs share one plan.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Inputs {
    /// The message lane, with the cost to this peer.
    pub messages: Attr,
    /// The one-sided lanes, likewise.
    pub lanes: Vec<Attr>,
    pub rails: Option<Railway>,
    /// The cost of copying each memory type to and from the host.
    pub staging: [Option<Cost>; TYPES],
    /// The cost of both copies where short ones have a faster way.
    pub shortcuts: [Option<Cost>; TYPES],
}

/// An endpoint's tables.
#[derive(Debug)]
pub(super) struct Plan {
    pub inputs: Inputs,
    /// The longest message that is sent whole.
    pub max_whole: usize,
    /// Host messages shorter than this are [`Protocol::Short`].
    pub short_below: usize,
    /// The offers of host memory that need nothing of their sender, unless a setting rules them out.
    unattended: Vec<Line>,
    /// Whether the settings leave both the threshold and the scheme to the costs.
    is_free: bool,
    messages: [Table; TYPES],
    offers: [Table; TYPES],
    accesses: [[Table; TYPES]; TYPES],
}

impl Plan {
    pub fn new(inputs: Inputs, config: &ProtocolConfig) -> Self {
        let max_whole = inputs.messages.max_whole.min(Stage::MIN);
        let threshold = config
            .rendezvous_from
            .get(inputs.messages.scope < Scope::Network);
        let offers = by_type(|memory| inputs.rendezvous(memory, config.scheme));
        let messages = by_type(|memory| {
            let mut lines = inputs.eager(memory, max_whole);
            let mut offers = offers[memory as usize].clone();
            let mut end_eager_below = |first: usize| {
                (lines.iter_mut()).for_each(|line| line.last = line.last.min(first - 1));
            };
            match threshold {
                None => {
                    shun_streaming(&mut offers);
                    // A scheme that is slower than eager messages would otherwise never be used, and
                    // a receiver would hold every long message that comes before its receive.
                    if config.scheme != Scheme::Auto {
                        end_eager_below(LEAST_STREAMED);
                    }
                }
                Some(0) => lines.clear(),
                Some(usize::MAX) => offers.clear(),
                Some(first) => {
                    end_eager_below(first);
                    offers.iter_mut().for_each(|line| line.first = first);
                }
            }
            Table::envelope(&[lines, offers].concat())
        });
        let smallest = messages[MemoryType::Host as usize].at(0);
        Self {
            short_below: if smallest.protocol == Protocol::Short {
                smallest.last + 1
            } else {
                0
            },
            unattended: (offers[MemoryType::Host as usize].iter().copied())
                .filter(|line| threshold.is_none() && line.protocol.lane().is_some())
                // A worker cannot read its own offer while it computes.
                .filter(|_| inputs.messages.scope != Scope::Worker)
                .collect(),
            is_free: threshold.is_none() && config.scheme == Scheme::Auto,
            offers: offers.map(|lines| Table::envelope(&lines)),
            accesses: by_type(|local| {
                by_type(|remote| Table::envelope(&inputs.access(local, remote)))
            }),
            inputs,
            max_whole,
            messages,
        }
    }

    /// For tagged and active messages.
    #[inline]
    pub fn messages(&self, memory: MemoryType) -> &Table {
        &self.messages[memory as usize]
    }

    /// For a reply in one range of host memory. In a stream, the copy of an eager message's last piece
    /// overlaps with that of the next one's first. A reply pays for it, which a link more than makes
    /// up for if it now has a higher `speed` than the tables assume.
    pub fn reply(
        &self,
        size: usize,
        absence: f64,
        speed: impl FnOnce() -> Option<f64>,
    ) -> Protocol {
        let last_piece = self.max_whole as f64 / COPY_BANDWIDTH;
        let [usual, reply] =
            [absence, absence + last_piece].map(|it| self.message(MemoryType::Host, size, it));
        match reply != usual && speed().is_some() {
            true => usual,
            false => reply,
        }
    }

    /// For a send that its caller waits for while the peer's crosses it. Both cores are busy then, so
    /// a copy is not shared, and such data has mostly just been written, which suits messages.
    pub fn awaited_exchange(&self, size: usize) -> Protocol {
        match self.messages(MemoryType::Host).at(size).protocol {
            Protocol::Shared(_) if self.is_free && size <= LONGEST_AWAITED => Protocol::Eager,
            usual => usual,
        }
    }

    /// For such a message in one range, which would take `delay` seconds more if it were eager.
    pub fn message(&self, memory: MemoryType, size: usize, delay: f64) -> Protocol {
        let usual = self.messages(memory).at(size);
        if usual.protocol == Protocol::Eager && memory == MemoryType::Host && size > self.max_whole
        {
            let time = usual.seconds(size) + delay;
            let faster = self.unattended.iter().filter(|it| it.seconds(size) < time);
            let fastest = faster.min_by(|a, b| a.seconds(size).total_cmp(&b.seconds(size)));
            return fastest.map_or(Protocol::Eager, |line| line.protocol);
        }
        usual.protocol
    }

    /// Whether a long payload in host memory is better off as messages than on a one-sided lane, if
    /// their link has just reached another `speed`.
    pub fn is_outrun(
        &self,
        size: usize,
        absence: f64,
        speed: impl FnOnce() -> Option<f64>,
    ) -> bool {
        let usual = self.messages(MemoryType::Host).at(size);
        let is_open = self.is_free && size >= LEAST_STREAMED && usual.protocol.lane().is_some();
        is_open && speed().is_some_and(|it| size as f64 / it + absence < usual.seconds(size))
    }

    /// For a message that is offered, by choice or because it must be.
    pub fn rendezvous(&self, memory: MemoryType, size: usize) -> Protocol {
        match self.messages(memory).at(size).protocol {
            Protocol::Short | Protocol::Eager => self.offers[memory as usize].at(size).protocol,
            chosen => chosen,
        }
    }

    /// For a stream send that is worth offering. Such offers cannot overlap as those of messages
    /// do, so they pay from twice the size.
    pub fn stream_offer(&self, memory: MemoryType, size: usize) -> Option<&Line> {
        let line = self.messages(memory).at(size / 2);
        (memory == MemoryType::Host && matches!(line.protocol, Protocol::Shared(_))).then_some(line)
    }

    /// For puts and gets on regions that are not mapped here.
    pub fn accesses(&self, local: MemoryType, remote: MemoryType) -> &Table {
        &self.accesses[local as usize][remote as usize]
    }
}

/// All of a streamed payload waits for a sender that is computing. So streaming takes only long
/// payloads, and none if a one-sided lane is faster for the longest.
fn shun_streaming(offers: &mut Vec<Line>) {
    let one_sided = offers.iter().filter(|line| line.protocol.lane().is_some());
    let fastest = one_sided.fold(f64::INFINITY, |least, line| least.min(line.per_byte));
    offers.retain_mut(|line| {
        if line.protocol != Protocol::Streamed {
            return true;
        }
        line.first = LEAST_STREAMED;
        line.per_byte < fastest
    });
}

pub(super) fn by_type<T>(mut make: impl FnMut(MemoryType) -> T) -> [T; TYPES] {
    std::array::from_fn(|index| make(MemoryType::ALL[index]))
}

impl Inputs {
    /// The time of one message with no payload.
    fn hop(&self) -> f64 {
        self.messages.cost.overhead + self.messages.cost.latency
    }

    /// Carrying a payload as messages, through the host at both ends.
    pub fn carried(&self, protocol: Protocol, ends: [MemoryType; 2], extra: f64) -> Line {
        let mut line = Line::new(
            protocol,
            self.hop() + extra,
            self.messages.cost.bandwidth.recip(),
        );
        // Where cards could move the payload in place, messages cost both ends a copy more.
        if self.cards(MemoryType::Host, MemoryType::Host).is_some() {
            line.per_byte += 2.0 / BOUNCE_BANDWIDTH;
        }
        for copy in ends
            .iter()
            .filter_map(|&memory| self.staging[memory as usize])
        {
            line.fixed += copy.overhead + copy.latency;
            line.per_byte += copy.bandwidth.recip();
        }
        line
    }

    fn eager(&self, memory: MemoryType, max_whole: usize) -> Vec<Line> {
        let mut eager = self.carried(Protocol::Eager, [memory; 2], REQUEST_OVERHEAD);
        eager.per_byte += UNEXPECTED_SHARE / COPY_BANDWIDTH;
        let short = Line {
            protocol: Protocol::Short,
            last: max_whole,
            fixed: self.hop(),
            ..eager
        };
        match self.shortcuts[memory as usize] {
            _ if memory == MemoryType::Host => vec![short, eager],
            Some(copies) => {
                let mut quick =
                    self.carried(Protocol::Eager, [MemoryType::Host; 2], REQUEST_OVERHEAD);
                quick.fixed += copies.overhead + copies.latency;
                quick.per_byte += copies.bandwidth.recip();
                vec![quick, eager]
            }
            None => vec![eager],
        }
    }

    fn one_sided(
        &self,
        local: MemoryType,
        remote: MemoryType,
    ) -> impl Iterator<Item = (usize, &Attr)> {
        let serves = move |attr: &Attr| {
            attr.local_memory.contains(local) && attr.remote_memory.contains(remote)
        };
        self.lanes
            .iter()
            .enumerate()
            .filter(move |(_, attr)| serves(attr))
    }

    /// The costs of the cards that copy between these types of memory. Within a host the cores do
    /// better than a card that all of them share.
    fn cards(&self, local: MemoryType, remote: MemoryType) -> Option<(Cost, rcache::Cost)> {
        let Railway { attr, registration } = self.rails?;
        let serves = attr.local_memory.contains(local) && attr.remote_memory.contains(remote);
        (serves && self.messages.scope == Scope::Network).then_some((attr.cost, registration?))
    }

    fn rendezvous(&self, memory: MemoryType, scheme: Scheme) -> Vec<Line> {
        let handshake = RENDEZVOUS_OVERHEAD + 2.0 * self.hop();
        let mut lines = Vec::new();
        // Without shared words a sender could not take back an offer that is being read.
        if self.messages.caps.contains(Caps::SHARED_MEMORY) && scheme != Scheme::Messages {
            for (lane, attr) in self.one_sided(memory, memory) {
                let fixed = handshake + attr.cost.overhead + attr.cost.latency;
                let per_byte = attr.cost.bandwidth.recip();
                let shares =
                    attr.caps.contains(Caps::CPU_COPIES) && self.messages.scope != Scope::Worker;
                if !shares || scheme != Scheme::Put {
                    lines.push(Line::new(Protocol::Copied(lane), fixed, per_byte));
                }
                if shares && scheme != Scheme::Get {
                    lines.push(Line::new(
                        Protocol::Shared(lane),
                        fixed + self.hop(),
                        per_byte / SHARING_GAIN,
                    ));
                }
            }
        }
        if let Some((cost, registration)) = self.cards(memory, memory)
            && scheme != Scheme::Messages
        {
            // Both ends register. The payload and then the loan's word each take a round trip.
            let each = registration.overhead + cost.overhead + 2.0 * cost.latency;
            let per_byte = cost.bandwidth.recip() + 2.0 * registration.growth;
            lines.push(Line::new(Protocol::Lent, handshake + 2.0 * each, per_byte));
        }
        if lines.is_empty() || scheme == Scheme::Auto {
            lines.push(self.carried(Protocol::Streamed, [memory; 2], handshake));
            if let Some(rails) = self.rails.filter(|it| it.registration.is_none())
                && memory == MemoryType::Host
            {
                let (fixed, cost) = (handshake + self.hop(), rails.attr.cost);
                lines.push(Line {
                    first: 2 * MIN_MESSAGE_STRIPE,
                    ..Line::new(Protocol::Striped, fixed, cost.bandwidth.recip())
                });
            }
        }
        lines
    }

    fn access(&self, local: MemoryType, remote: MemoryType) -> Vec<Line> {
        let direct = self
            .one_sided(local, remote)
            .map(|(lane, Attr { cost, .. })| {
                Line::new(
                    Protocol::Direct(lane),
                    cost.overhead + cost.latency,
                    cost.bandwidth.recip(),
                )
            });
        let mut lines: Vec<_> = direct.collect();
        // Programs count on an access that needs nothing of a remote target, whatever it costs.
        if let Some((cost, registration)) = self.cards(local, remote) {
            let fixed = cost.overhead + 2.0 * cost.latency;
            let per_byte = cost.bandwidth.recip() + registration.growth;
            lines.push(Line::new(Protocol::Card, fixed, per_byte));
            return lines;
        }
        // Emulation spends the target's core too, and waits for it: it has to win clearly.
        let mut emulated = self.carried(Protocol::Emulated, [local, remote], self.hop());
        emulated.per_byte *= 2.0;
        lines.push(emulated);
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ucs::config::Settings;
    use uct::MemoryTypes;

    fn lane(caps: Caps, latency: f64, bandwidth: f64) -> Attr {
        Attr {
            caps,
            scope: Scope::Host,
            max_whole: Attr::MIN_WHOLE,
            remote_memory: MemoryTypes::HOST,
            local_memory: MemoryTypes::HOST,
            cost: Cost {
                overhead: 0.0,
                latency,
                bandwidth,
            },
        }
    }

    fn plan(setting: &[(&str, &str)]) -> Plan {
        let mut settings = Settings::defaults();
        setting
            .iter()
            .for_each(|(key, value)| settings.set(key, value));
        let inputs = Inputs {
            messages: lane(Caps::MESSAGES | Caps::SHARED_MEMORY, 1e-7, 6e9),
            lanes: vec![lane(Caps::ONE_SIDED | Caps::CPU_COPIES, 1e-6, 10e9)],
            rails: None,
            staging: [None; TYPES],
            shortcuts: [None; TYPES],
        };
        Plan::new(inputs, &settings.read().unwrap())
    }

    fn protocols(plan: &Plan) -> Vec<Protocol> {
        plan.messages(MemoryType::Host)
            .0
            .iter()
            .map(|row| row.protocol)
            .collect()
    }

    #[test]
    fn larger_messages_move_to_the_faster_lane() {
        let expected = [Protocol::Short, Protocol::Eager, Protocol::Shared(0)];
        assert_eq!(protocols(&plan(&[])), expected);
        assert_eq!(plan(&[]).short_below, Attr::MIN_WHOLE + 1);
    }

    #[test]
    fn only_long_payloads_with_no_faster_lane_are_streamed() {
        let last_row = |bandwidth| {
            let inputs = Inputs {
                lanes: vec![lane(Caps::ONE_SIDED | Caps::CPU_COPIES, 2e-6, bandwidth)],
                ..plan(&[]).inputs
            };
            let plan = Plan::new(inputs, &Settings::defaults().read().unwrap());
            assert_eq!(protocols(&plan).len(), 3);
            let row = *plan.messages(MemoryType::Host).at(usize::MAX);
            assert_eq!(plan.rendezvous(MemoryType::Host, row.first), row.protocol);
            row
        };
        let slow = last_row(3e9);
        assert_eq!((slow.protocol, slow.first), (Protocol::Streamed, 256 << 10));
        assert_eq!(last_row(3.4e9).protocol, Protocol::Shared(0));
    }

    #[test]
    fn a_sender_that_computes_offers_what_the_peer_can_read() {
        let chosen =
            |settings, size, absence| plan(settings).message(MemoryType::Host, size, absence);
        assert_eq!(chosen(&[], 10_000, 0.0), Protocol::Eager);
        assert_eq!(chosen(&[], 10_000, 0.1e-6), Protocol::Eager);
        assert_eq!(chosen(&[], 10_000, 2e-6), Protocol::Shared(0));
        assert_eq!(chosen(&[], 8000, 1.0), Protocol::Short);
        for fixed in [&[("RNDV_SCHEME", "am")], &[("RNDV_THRESH", "20k")]] {
            assert_eq!(chosen(fixed, 10_000, 1.0), Protocol::Eager);
        }
        let mut own = plan(&[]).inputs;
        own.messages.scope = Scope::Worker;
        let own = Plan::new(own, &Settings::defaults().read().unwrap());
        assert_eq!(own.message(MemoryType::Host, 10_000, 1.0), Protocol::Eager);
    }

    #[test]
    fn a_link_that_has_become_faster_takes_long_payloads_from_a_lane() {
        let outrun =
            |settings, size, absence, speed| plan(settings).is_outrun(size, absence, || speed);
        assert!(outrun(&[], 1 << 20, 0.0, Some(28e9)));
        assert!(!outrun(&[], 1 << 20, 0.0, None));
        assert!(!outrun(&[], 1 << 20, 0.0, Some(16e9)));
        assert!(!outrun(&[], 1 << 20, 50e-6, Some(28e9)));
        assert!(!outrun(&[], 100_000, 0.0, Some(28e9)));
        for fixed in [&[("RNDV_SCHEME", "put_zcopy")], &[("RNDV_THRESH", "20k")]] {
            assert!(!outrun(fixed, 1 << 20, 0.0, Some(28e9)));
        }
    }

    #[test]
    fn a_reply_is_offered_sooner_unless_its_link_is_faster_than_usual() {
        let plan = plan(&[]);
        let is_eager = |&size: &usize| plan.message(MemoryType::Host, size, 0.0) == Protocol::Eager;
        let longest = (10_000..1 << 20).take_while(is_eager).last().unwrap();
        assert_eq!(plan.reply(longest, 0.0, || None), Protocol::Shared(0));
        assert_eq!(plan.reply(longest, 0.0, || Some(28e9)), Protocol::Eager);
        assert_eq!(plan.reply(longest, 1.0, || Some(28e9)), Protocol::Shared(0));
    }

    #[test]
    fn an_awaited_exchange_stays_eager_for_longer_unless_a_setting_decides() {
        let chosen = |settings, size| plan(settings).awaited_exchange(size);
        let longest = LONGEST_AWAITED;
        assert_eq!(
            plan(&[]).message(MemoryType::Host, longest, 0.0),
            Protocol::Shared(0)
        );
        assert_eq!(chosen(&[], longest), Protocol::Eager);
        assert_eq!(chosen(&[], longest + 1), Protocol::Shared(0));
        assert_eq!(
            chosen(&[("RNDV_THRESH", "20k")], longest),
            Protocol::Shared(0)
        );
    }

    #[test]
    fn settings_override_the_costs() {
        let fixed = plan(&[("RNDV_THRESH", "1k"), ("RNDV_SCHEME", "get_zcopy")]);
        assert_eq!(protocols(&fixed), [Protocol::Short, Protocol::Copied(0)]);
        assert_eq!(fixed.short_below, 1024);
        assert_eq!(
            protocols(&plan(&[("RNDV_THRESH", "inf")])),
            [Protocol::Short, Protocol::Eager]
        );
        let always = plan(&[("RNDV_THRESH", "0"), ("RNDV_SCHEME", "am")]);
        assert_eq!(
            (protocols(&always), always.short_below),
            (vec![Protocol::Streamed], 0)
        );
    }

    #[test]
    fn a_named_scheme_takes_long_messages_however_slow_it_is() {
        let schemes = [
            ("get_zcopy", Protocol::Copied(0)),
            ("put_zcopy", Protocol::Shared(0)),
            ("am", Protocol::Streamed),
        ];
        for (scheme, protocol) in schemes {
            let mut settings = Settings::defaults();
            settings.set("RNDV_SCHEME", scheme);
            let inputs = Inputs {
                lanes: vec![lane(Caps::ONE_SIDED | Caps::CPU_COPIES, 1e-6, 1e9)],
                ..plan(&[]).inputs
            };
            let plan = Plan::new(inputs, &settings.read().unwrap());
            let row = plan.messages(MemoryType::Host).at(usize::MAX);
            assert_eq!((row.protocol, row.first), (protocol, 256 << 10));
        }
    }

    #[test]
    fn the_cost_of_registration_decides_where_zero_copy_starts() {
        let start = |overhead, growth| {
            let attr = Attr {
                scope: Scope::Network,
                ..lane(Caps::MESSAGES | Caps::REGISTERED, 1e-6, 12e9)
            };
            let registration = Some(rcache::Cost { overhead, growth });
            let inputs = Inputs {
                messages: attr,
                lanes: Vec::new(),
                rails: Some(Railway { attr, registration }),
                staging: [None; TYPES],
                shortcuts: [None; TYPES],
            };
            let plan = Plan::new(inputs, &Settings::defaults().read().unwrap());
            let mut rows = plan.messages(MemoryType::Host).0.iter();
            let lent = rows.find(|row| row.protocol == Protocol::Lent);
            lent.map(|row| row.first >> 10)
        };
        assert!(matches!(start(0.3e-6, 0.0), Some(16..64)));
        assert!(matches!(start(16e-6, 0.06e-9), Some(512..1024)));
        assert_eq!(start(16e-6, 1e-9), None);
    }

    #[test]
    fn the_envelope_is_the_minimum_at_every_size() {
        let line = |lane, fixed, per_byte| Line::new(Protocol::Direct(lane), fixed, per_byte);
        let lines = [
            Line {
                last: 40,
                ..line(0, 1.0, 5.0)
            },
            line(1, 100.5, 4.0),
            Line {
                first: 700,
                last: 900,
                ..line(2, 0.0, 1.0)
            },
            line(3, 900.5, 2.0),
        ];
        let table = Table::envelope(&lines);
        for size in 0..2000 {
            let open = lines
                .iter()
                .filter(|line| (line.first..=line.last).contains(&size));
            let best = open.map(|line| line.seconds(size)).fold(f64::MAX, f64::min);
            assert_eq!(table.at(size).seconds(size), best, "at {size}");
        }
        assert_eq!(table.at(usize::MAX).protocol, Protocol::Direct(3));
    }
}
