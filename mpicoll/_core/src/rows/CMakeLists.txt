mpicoll_extension(rows module.cpp rows.cpp)
