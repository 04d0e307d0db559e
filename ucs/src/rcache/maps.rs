//! Finds the mapping that holds an address.

// Calls `PROCMAP_QUERY`.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

/// The kernel's `struct procmap_query`.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    flags: u64,
    address: u64,
    start: u64,
    end: u64,
    rights: u64,
    page_size: u64,
    offset: u64,
    inode: u64,
    rest: [u64; 4],
}

const PROCMAP_QUERY: libc::Ioctl = libc::_IOWR::<Query>(b'f' as u32, 17);

/// The whole mapping around `address`, if it is private and anonymous. The pages of any other kind
/// can be replaced from outside the process, as by truncating a file.
pub fn anonymous(address: usize) -> Option<Range<usize>> {
    let maps = File::open("/proc/thread-self/maps").ok()?;
    let mut query = Query {
        size: size_of::<Query>() as u64,
        address: address as u64,
        ..Query::default()
    };
    // SAFETY: the argument has the request's type, and names no buffer.
    if unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY, &raw mut query) } == 0 {
        return (query.inode == 0).then_some(query.start as usize..query.end as usize);
    }
    // Before Linux 6.11 there is only the text.
    search(BufReader::new(maps), address)
}

fn search(maps: impl BufRead, address: usize) -> Option<Range<usize>> {
    for line in maps.split(b'\n') {
        let line = line.ok()?;
        let line = String::from_utf8_lossy(&line);
        let mut fields = line.split_ascii_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let number = |text| usize::from_str_radix(text, 16).ok();
        let range = number(start)?..number(end)?;
        if address < range.end {
            return (range.contains(&address) && fields.nth(3)? == "0").then_some(range);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_text_tells_anonymous_memory_from_files_and_holes() {
        let text = b"1000-3000 rw-p 00000000 00:00 0    [heap]\n\
                     4000-5000 rw-s 00000000 00:01 77   /memfd:\xff (deleted)\n\
                     5000-6000 rw-p 00000000 00:00 0\n";
        let found = [0x2fff, 0x3000, 0x4000, 0x5000, 0x6000].map(|at| super::search(&text[..], at));
        let expected = [Some(0x1000..0x3000), None, None, Some(0x5000..0x6000), None];
        assert_eq!(found, expected);
    }
}
