#include <gtest/gtest.h>

int main(int argc, char **argv)
{
    // A run that is killed on a time-out must still show which test it was in.
    setvbuf(stdout, nullptr, _IOLBF, 0);
    testing::InitGoogleTest(&argc, argv);
    return RUN_ALL_TESTS();
}
