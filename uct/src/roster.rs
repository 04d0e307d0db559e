//! A worker's interfaces, and which of them it polls.

use std::any::Any;
use std::hint::cold_path;
use std::time::Instant;

use crate::shm::Shm;
use crate::{Iface, Sink};

/// An interface's place in its worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct IfaceId(u8);

impl IfaceId {
    #[cfg(test)]
    pub(crate) const FIRST: Self = Self(0);

    /// How many interfaces were opened before it.
    #[inline]
    pub fn index(self) -> usize {
        usize::from(self.0)
    }
}

struct Slot {
    /// None for the one that the roster holds itself.
    iface: Option<Box<dyn Iface>>,
    /// Whether progress skips it, as the last tick found it dormant and nothing has used it since.
    dormant: bool,
}

#[derive(Default)]
pub(crate) struct Roster {
    slots: Vec<Slot>,
    /// The interfaces that are not dormant, but for the one below.
    awake: Vec<IfaceId>,
    /// A short message on shm takes so few instructions that calls through the trait would add a
    /// third. So the first such interface is held in place, by its type.
    shm: Option<(IfaceId, Shm)>,
    is_shm_awake: bool,
}

impl Roster {
    /// The id that the next interface gets, if there is room for one.
    pub fn next_id(&self) -> Option<IfaceId> {
        u8::try_from(self.slots.len()).ok().map(IfaceId)
    }

    pub fn ids(&self) -> impl Iterator<Item = IfaceId> + use<> {
        (0..self.slots.len()).map(|index| IfaceId(index as u8))
    }

    pub fn add(&mut self, id: IfaceId, iface: Box<dyn Iface>) {
        let iface = if self.shm.is_none() && (&*iface as &dyn Any).is::<Shm>() {
            self.shm = (iface as Box<dyn Any>).downcast().ok().map(|it| (id, *it));
            None
        } else {
            Some(iface)
        };
        let dormant = true;
        self.slots.push(Slot { iface, dormant });
        self.rouse(id);
    }

    #[inline]
    pub fn get(&self, id: IfaceId) -> &dyn Iface {
        match (&self.slots[id.index()].iface, &self.shm) {
            (Some(iface), _) => &**iface,
            (None, shm) => &shm.as_ref().expect("it was moved here").1,
        }
    }

    #[inline(always)]
    fn get_mut(&mut self, id: IfaceId) -> &mut dyn Iface {
        match (&mut self.slots[id.index()].iface, &mut self.shm) {
            (Some(iface), _) => &mut **iface,
            (None, shm) => {
                let (_, shm) = shm.as_mut().expect("it was moved here");
                shm.end_row();
                shm
            }
        }
    }

    /// An interface for any use, after which it may have work.
    #[inline(always)]
    pub fn wake(&mut self, id: IfaceId) -> &mut dyn Iface {
        if self.slots[id.index()].dormant {
            cold_path();
            self.rouse(id);
        }
        self.get_mut(id)
    }

    #[inline(never)]
    fn rouse(&mut self, id: IfaceId) {
        let slot = &mut self.slots[id.index()];
        slot.dormant = false;
        match &slot.iface {
            Some(iface) if iface.is_passive() => {}
            Some(_) => self.awake.push(id),
            None => self.is_shm_awake = true,
        }
    }

    /// Whether any is awake beside the one held in place.
    #[inline(always)]
    pub fn has_others(&self) -> bool {
        !self.awake.is_empty()
    }

    /// The one at this place among those.
    #[inline(always)]
    pub fn other(&mut self, place: usize) -> Option<&mut (dyn Iface + 'static)> {
        self.slots[self.awake.get(place)?.index()]
            .iface
            .as_deref_mut()
    }

    /// The interface with this id, if it is the one held in place. It is awake while it has a link.
    #[inline(always)]
    pub fn shm(&mut self, id: IfaceId) -> Option<&mut Shm> {
        (self.shm.as_mut()).and_then(|(held, shm)| (*held == id).then_some(shm))
    }

    /// That interface, whatever its id.
    #[inline(always)]
    pub fn any_shm(&mut self) -> Option<&mut Shm> {
        self.shm.as_mut().map(|(_, shm)| shm)
    }

    /// That interface, if it is awake.
    #[inline(always)]
    pub fn shm_awake(&mut self) -> Option<&mut Shm> {
        (self.shm.as_mut()).and_then(|(_, shm)| self.is_shm_awake.then_some(shm))
    }

    /// Ticks them all, and finds out which are dormant.
    pub fn tick(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.awake.clear();
        self.is_shm_awake = false;
        for id in self.ids() {
            let iface = self.get_mut(id);
            iface.tick(now, sink);
            match iface.is_dormant() {
                true => self.slots[id.index()].dormant = true,
                false => self.rouse(id),
            }
        }
    }
}
