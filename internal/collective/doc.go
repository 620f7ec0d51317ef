// Package collective moves and combines bytes among the ranks of a job. It needs no agent: a store in which to find
// the other ranks, and a key that they share, are enough.
//
// # Links
//
// A process has one Endpoint, with at most one link to each other rank, made when either side first needs it: shared
// memory if the two can reach the same abstract socket, else TCP. Every Group uses those same links. A link carries
// frames of bounded size, each labelled with its stream: epoch, group and tag.
//
// No goroutine stands between a call and its link. The call reads the link itself, uses its own frames where they lie,
// and moves those of other streams to the link's unexpected-frame queue, so streams never wait for each other. No stream
// runs more than a few frames ahead of its reader, so that queue does not grow with a message.
//
// # Algorithms
//
// The ranks of one host form a full mesh, and so do the leaders, each host's first rank. Within a full mesh every rank
// talks directly to every other, in rounds of one frame each way. Small reductions send everything to everyone; large
// ones give each rank a share to reduce. Either way elements are combined in rank order, so the result depends only on
// the inputs and on which ranks share a host. A group that spans hosts works within each host, then among the leaders,
// so that data crosses the network once per host, and a rank reads from the store only the addresses that it dials.
//
// Where a host has more than 16 of a group's ranks, each host's ranks form a tree instead of a full mesh, so that the
// links grow only as the ranks do. A reduction then combines each rank's data with its subtrees' results, in rank order.
//
// Whatever the operation, a collective's first frames follow the same pattern, and each frame describes its call.
// Calls that differ therefore meet and fail rather than wait for each other, and no rank finishes a collective before
// all have begun it. Ranks that give one name to different lists of members find out from their unexpected
// frames.
//
// # Waiting
//
// A call that cannot go on spins for a few microseconds (unless ranks outnumber CPUs), offers its CPU to others a bounded
// number of times, and then sleeps in poll(2) on its group's links. Only then does it look for reasons to give up:
// a rank that it still needs has gone, has failed, or has moved on to another epoch.
//
// # Failure
//
// Any error, a bad argument included, fails the group on this rank until the epoch ends, and the other members are told
// the original cause. If that is a rank's own lack of a resource, they are told that they have lost it, so that the
// job's verdict blames it and not them. A new epoch starts every group afresh: frames of earlier epochs are dropped,
// and since frames are written whole or not at all, a link survives a call that stops half-way.
package collective
