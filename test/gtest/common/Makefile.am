## Helpers over the public API, shared by the gtest binaries.

libtestcommon_a_SOURCES += \
    test/gtest/common/buffer.cc test/gtest/common/buffer.h \
    test/gtest/common/child.cc test/gtest/common/child.h \
    test/gtest/common/fixture.cc test/gtest/common/fixture.h \
    test/gtest/common/node.cc test/gtest/common/node.h \
    test/gtest/common/op.cc test/gtest/common/op.h \
    test/gtest/common/support.cc test/gtest/common/support.h
