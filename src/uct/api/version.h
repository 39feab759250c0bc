/* The UCX release whose UCP API the library provides. MPI configure scripts read it from here.
 * The transport layer itself is internal, and is not UCX's UCT API. */

#ifndef UCT_VERSION_H
#define UCT_VERSION_H

#define UCT_VERNO_MAJOR  1
#define UCT_VERNO_MINOR  22
#define UCT_VERNO_PATCH  0
#define UCT_VERNO_EXTRA  ""
#define UCT_VERNO_STRING "1.22.0"

#define UCT_MAJOR_BIT 24UL
#define UCT_MINOR_BIT 16UL

#define UCT_VERSION(major, minor) (((major) << UCT_MAJOR_BIT) | ((minor) << UCT_MINOR_BIT))
#define UCT_API                   UCT_VERSION(1L * UCT_VERNO_MAJOR, 1L * UCT_VERNO_MINOR)

#endif
